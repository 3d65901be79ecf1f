#include "runtime/memory.hpp"

#include <cstring>
#include <map>
#include <mutex>

#include "common/base.h"
#include "runtime/grid.hpp"

namespace emulator {
namespace {

// Unused bytes after each allocation, so that a small overrun cannot land in the next one.
constexpr size_t kGapBytes = 64 << 10;

std::map<uintptr_t, size_t, std::greater<>> allocations;

char* poisoned(size_t bytes, size_t alignment) {
  void* memory = std::aligned_alloc(alignment, fulmen::round_up(bytes + kGapBytes, alignment));
  if (memory == nullptr) throw std::bad_alloc();
  return static_cast<char*>(std::memset(memory, kPoison, bytes));
}

__attribute__((noinline)) void check_off_stack(uintptr_t address, size_t bytes, bool writes) {
  const char* what = writes ? "a store" : "a load";
  SharedMemory& shared = self->block->shared;
  if (shared.holds(address)) {
    const uint32_t at = shared.address_of(address);
    writes ? shared.write(what, at, bytes, 1, SharedMemory::Proxy::kGeneric)
           : shared.check(what, at, bytes, 1);
    return;
  }
  const Entry& entry = grid->entry();
  const char* first = writes ? entry.static_shared_begin : entry.image_begin;
  const auto* pointer = reinterpret_cast<const char*>(address);
  if (first <= pointer && pointer + bytes <= entry.static_shared_end) return;
  check_global(what, address, bytes);
}

void check_access(uintptr_t address, size_t bytes, bool writes) {
  if (!self->fiber.stack_holds(address)) check_off_stack(address, bytes, writes);
}

}  // namespace

void* allocate(size_t bytes) {
  char* memory = poisoned(bytes, 256);
  allocations[reinterpret_cast<uintptr_t>(memory)] = bytes;
  return memory;
}

bool release(void* memory) {
  if (allocations.erase(reinterpret_cast<uintptr_t>(memory)) == 0) return false;
  std::free(memory);
  return true;
}

bool is_allocated(uintptr_t address, size_t bytes) {
  const auto below = allocations.lower_bound(address);
  return below != allocations.end() && bytes <= below->second &&
         address - below->first <= below->second - bytes;
}

void check_global(const char* what, uintptr_t address, size_t bytes) {
  if (!self->follows_earlier_kernels) {
    fault(what, " touches global memory before wait_for_earlier_kernels(), in an early launch");
  }
  if (is_allocated(address, bytes)) return;
  const auto near = allocations.lower_bound(address + kGapBytes / 2);
  if (near == allocations.end()) fault("stray access: ", what, " at ", Hex{address});
  fault("stray access: ", what, " of ", bytes, " bytes at offset ",
        static_cast<int64_t>(address - near->first), " of a global allocation of ", near->second);
}

SharedMemory::SharedMemory(uint32_t bytes)
    : capacity_(bytes),
      bytes_(poisoned(bytes, kFirstAddress), std::free),
      chunks_(fulmen::ceil_div(bytes, kChunkBytes)) {}

void* SharedMemory::claim(uint32_t bytes) {
  if (bytes > capacity_) {
    fault("the kernel takes ", bytes, " bytes of shared memory, but was launched with ", capacity_);
  }
  claimed_ = fulmen::greater(claimed_, bytes);
  return bytes_.get();
}

char* SharedMemory::check(const char* what, uint32_t address, uint32_t bytes,
                          uint32_t alignment) const {
  const int64_t offset = offset_of(address);
  if (offset < 0 || offset + bytes > claimed_) {
    fault("stray access: ", what, " of ", bytes, " bytes at offset ", offset,
          " of shared memory, which has ", claimed_);
  }
  if ((address & (alignment - 1)) != 0) {
    fault(what, " at offset ", offset, " of shared memory is not aligned to ", alignment);
  }
  return at(address);
}

char* SharedMemory::write(const char* what, uint32_t address, uint32_t bytes, uint32_t alignment,
                          Proxy proxy) {
  char* pointer = check(what, address, bytes, alignment);
  for (uint32_t next = address & -kChunkBytes; next < address + bytes; next += kChunkBytes) {
    Chunk& chunk = chunk_at(next);
    if (chunk.readers != 0) {
      fault("race: ", what, " overwrites offset ", offset_of(next),
            " of shared memory, which a wgmma or a TMA store that was not waited for is reading");
    }
    chunk.writer = proxy == Proxy::kAsync ? kNobody : static_cast<int16_t>(self->index);
    chunk.fences = self->proxy_fences;
  }
  return pointer;
}

const char* SharedMemory::begin_async_read(const char* what, uint32_t address) {
  const char* pointer = check(what, address, kChunkBytes, kChunkBytes);
  Chunk& chunk = chunk_at(address);
  if (chunk.writer == kAnybody && fences_ == chunk.fences) {
    fault("race: ", what, " reads offset ", offset_of(address),
          " of shared memory, where a cp.async has landed with no publish_to_async_proxy() since");
  }
  if (chunk.writer >= 0 && self->block->threads[chunk.writer].proxy_fences == chunk.fences) {
    fault("race: ", what, " reads offset ", offset_of(address), " of shared memory, which thread ",
          chunk.writer, " wrote with no publish_to_async_proxy() since");
  }
  ++chunk.readers;
  return pointer;
}

void* dynamic_shared(uint32_t bytes) { return self->block->shared.claim(bytes); }

uint32_t shared_address(const void* pointer) {
  const SharedMemory& shared = self->block->shared;
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  if (!shared.holds(address)) fault("shared_address() of a pointer outside dynamic shared memory");
  const auto rank = static_cast<uint32_t>(self->block->index % self->block->cluster->blocks.size());
  return rank << SharedMemory::kWindowBits | shared.address_of(address);
}

void publish_to_async_proxy() {
  ++self->proxy_fences;
  self->block->shared.count_fence();
}

// What the sanitizers make a kernel call.
// NOLINTBEGIN(bugprone-reserved-identifier)
#pragma GCC visibility push(default)
extern "C" {

#define EMULATOR_CHECKS(bytes)                                                        \
  void __asan_load##bytes##_noabort(uintptr_t at) { check_access(at, bytes, false); } \
  void __asan_store##bytes##_noabort(uintptr_t at) { check_access(at, bytes, true); }
EMULATOR_CHECKS(1)
EMULATOR_CHECKS(2)
EMULATOR_CHECKS(4)
EMULATOR_CHECKS(8)
EMULATOR_CHECKS(16)
#undef EMULATOR_CHECKS

void __asan_loadN_noabort(uintptr_t at, size_t bytes) { check_access(at, bytes, false); }
void __asan_storeN_noabort(uintptr_t at, size_t bytes) { check_access(at, bytes, true); }
void __asan_handle_no_return() {}

void __ubsan_handle_type_mismatch_v1(void* /*source*/, uintptr_t at) {
  fault("misaligned access at ", Hex{at});
}
void __ubsan_handle_divrem_overflow() { fault("integer division by zero"); }
}
#pragma GCC visibility pop
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace emulator
