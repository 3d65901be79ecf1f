// Global and shared memory, and who may touch them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <vector>

namespace emulator {

constexpr uint8_t kPoison = 0xff;  // A NaN of every type.
constexpr uint32_t kChunkBytes = 16;

// Global memory starts poisoned.
void* allocate(size_t bytes);
bool release(void* memory);
bool is_allocated(uintptr_t address, size_t bytes);

// Faults unless the running thread may touch these bytes of global memory.
void check_global(const char* what, uintptr_t address, size_t bytes);

// The 128-byte swizzle of TMA and wgmma, which works on the address.
constexpr uint32_t swizzle(uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

// A block's dynamic shared memory. Each function that takes `what` faults on a stray access.
class SharedMemory {
 public:
  static constexpr uint32_t kFirstAddress = 1024;  // As on an H100.

  // The bits of an address above these hold its block's rank in the cluster.
  static constexpr int kWindowBits = 24;
  static int32_t offset_of(uint32_t address) {
    return static_cast<int32_t>(address % (1U << kWindowBits) - kFirstAddress);
  }

  explicit SharedMemory(uint32_t bytes);

  // What lies past the largest claim is out of bounds, whatever the launch has set aside.
  void* claim(uint32_t bytes);

  bool holds(uintptr_t pointer) const { return pointer - base() < capacity_; }
  uint32_t address_of(uintptr_t pointer) const { return pointer - base() + kFirstAddress; }
  char* at(uint32_t address) const { return bytes_.get() + offset_of(address); }

  char* check(const char* what, uint32_t address, uint32_t bytes, uint32_t alignment) const;

  // TMA and wgmma read and write through the async proxy, and all else through the generic one.
  enum class Proxy { kGeneric, kAsync };
  char* write(const char* what, uint32_t address, uint32_t bytes, uint32_t alignment, Proxy proxy);

  // A cp.async that reports to a barrier lands outside its thread, so the proxy fence is left to
  // whoever waits there.
  void land_unseen(uint32_t address) {
    chunk_at(address).writer = kAnybody;
    chunk_at(address).fences = fences_;
  }
  void count_fence() { ++fences_; }

  // Between these two, nothing may write the chunk.
  const char* begin_async_read(const char* what, uint32_t address);
  void end_async_read(uint32_t address) { --chunk_at(address).readers; }

 private:
  static constexpr int16_t kNobody = -1;
  static constexpr int16_t kAnybody = -2;

  struct Chunk {
    uint16_t readers = 0;
    int16_t writer = kNobody;  // The thread that last wrote through the generic proxy,
    uint32_t fences = 0;       // and how many proxy fences it had passed by then.
  };

  uintptr_t base() const { return reinterpret_cast<uintptr_t>(bytes_.get()); }
  Chunk& chunk_at(uint32_t address) { return chunks_[offset_of(address) / kChunkBytes]; }

  uint32_t capacity_;
  uint32_t claimed_ = 0;
  uint32_t fences_ = 0;  // Of all threads.
  std::unique_ptr<char, decltype(&std::free)> bytes_;
  std::vector<Chunk> chunks_;
};

}  // namespace emulator
