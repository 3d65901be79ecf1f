// The blocks of counters that kernels claim work from: one for each sequence of kernels that may
// run at the same time as another.
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <tuple>
#include <vector>

#include "gpu/device.hpp"
#include "gpu/driver.hpp"
#include "problem/error.hpp"

namespace fulmen::gpu {
namespace {

constexpr size_t kSlotsPerChunk = 1024;
constexpr size_t kReservedSlots = 256;

struct Owner {
  enum class Kind { kLegacyStream, kThreadStream, kStreamId, kStreamHandle };

  Kind kind;
  uint64_t stream = 0;
  bool captured = false;
  uint64_t capture = 0;

  auto fields() const { return std::tie(kind, stream, captured, capture); }
  bool operator<(const Owner& other) const { return fields() < other.fields(); }
};

// Unlike std::thread::id, never used again: a thread's stream may still be running after it ends.
uint64_t thread_serial() {
  static std::atomic<uint64_t> next = 0;
  thread_local const uint64_t serial = next++;
  return serial;
}

// Sets `graph` if the stream is being captured.
Owner owner_of(cu::Handle stream, cu::Handle& graph) {
  const auto handle = reinterpret_cast<uintptr_t>(stream);
  // The legacy stream cannot be captured.
  if (handle == 0 || handle == cu::kLegacyStream) return {Owner::Kind::kLegacyStream};

  cu::Enum status = cu::kCaptureNone;
  uint64_t capture = 0;
  check(driver().cuStreamGetCaptureInfo_v2(stream, &status, &capture, &graph, nullptr, nullptr),
        "query the stream");
  const bool captured = status == cu::kCaptureActive;
  if (!captured && status != cu::kCaptureNone) {
    fail(FULMEN_DEVICE_ERROR, "the stream's capture has been invalidated by an earlier error.");
  }
  if (handle == cu::kPerThreadStream) {
    return {Owner::Kind::kThreadStream, thread_serial(), captured, captured ? capture : 0};
  }
  // A capture forbids cuStreamGetId. Elsewhere a handle will not do, because a new stream can take
  // that of a destroyed one whose work is still running.
  if (captured) return {Owner::Kind::kStreamHandle, handle, true, capture};
  uint64_t id = 0;
  check(driver().cuStreamGetId(stream, &id), "identify the stream");
  return {Owner::Kind::kStreamId, id};
}

// A graph's slot comes back when the graph dies. A stream's never does, since the driver does not
// tell of a stream's end.
//
// The driver's own thread takes the lock to return a slot, so it is never held across a driver
// call.
class CounterPool {
 public:
  uint32_t* slot_of(const Owner& owner, cu::Handle graph) {
    {
      const std::lock_guard lock(mutex_);
      if (const auto found = owned_.find(owner); found != owned_.end()) return found->second;
    }
    uint32_t* slot = take();
    if (owner.captured) lend_to_graph(graph, {this, owner, slot});
    const std::lock_guard lock(mutex_);
    const auto [entry, is_first] = owned_.try_emplace(owner, slot);
    if (!is_first && !owner.captured) free_.push_back(slot);
    return entry->second;
  }

  void reserve() {
    std::unique_lock lock(mutex_);
    if (free_.size() < kReservedSlots) grow(lock);
  }

 private:
  struct Loan {
    CounterPool* pool;
    Owner owner;
    uint32_t* slot;
  };

  uint32_t* take() {
    std::unique_lock lock(mutex_);
    if (free_.empty()) grow(lock);
    uint32_t* slot = free_.back();
    free_.pop_back();
    return slot;
  }

  void grow(std::unique_lock<std::mutex>& lock) {
    lock.unlock();
    uint32_t* chunk = allocate_zeroed(kSlotsPerChunk * kCounterWords);
    lock.lock();
    // With room for every slot, returning one cannot throw.
    free_.reserve(free_.capacity() + kSlotsPerChunk);
    for (size_t i = 0; i < kSlotsPerChunk; ++i) free_.push_back(chunk + i * kCounterWords);
  }

  // The zeroing must neither join a capture nor wait for the caller's streams, hence a private one.
  static uint32_t* allocate_zeroed(size_t words) {
    const OutsideCapture outside;
    cu::Handle stream = nullptr;
    check(driver().cuStreamCreate(&stream, cu::kStreamNonBlocking), "create a stream");
    uint64_t address = 0;
    cu::Result result = driver().cuMemAlloc_v2(&address, words * sizeof(uint32_t));
    if (result == cu::kSuccess) result = driver().cuMemsetD32Async(address, 0, words, stream);
    if (result == cu::kSuccess) result = driver().cuStreamSynchronize(stream);
    driver().cuStreamDestroy_v2(stream);
    check(result, "allocate the kernels' counters");
    return reinterpret_cast<uint32_t*>(address);
  }

  // The graph's clones and instances share the reference, and hold it while they run.
  static void lend_to_graph(cu::Handle graph, const Loan& terms) {
    auto* loan = new Loan(terms);
    cu::Handle object = nullptr;
    cu::Result result =
        driver().cuUserObjectCreate(&object, loan, end_loan, 1, cu::kUserObjectNoDestructorSync);
    if (result != cu::kSuccess) {
      end_loan(loan);
    } else {
      result = driver().cuGraphRetainUserObject(graph, object, 1, cu::kGraphUserObjectMove);
      if (result != cu::kSuccess) driver().cuUserObjectRelease(object, 1);
    }
    check(result, "attach the kernels' counters to the captured graph");
  }

  static void end_loan(void* data) {
    const std::unique_ptr<Loan> loan(static_cast<Loan*>(data));
    CounterPool& pool = *loan->pool;
    const std::lock_guard lock(pool.mutex_);
    const auto found = pool.owned_.find(loan->owner);
    if (found != pool.owned_.end() && found->second == loan->slot) pool.owned_.erase(found);
    pool.free_.push_back(loan->slot);
  }

  std::mutex mutex_;
  std::map<Owner, uint32_t*> owned_;
  std::vector<uint32_t*> free_;
};

CounterPool& pool_of(const DeviceScope& scope) {
  struct Registry {
    std::mutex mutex;
    std::map<int32_t, CounterPool> pools;
  };
  static auto* const registry = new Registry;
  const std::lock_guard lock(registry->mutex);
  return registry->pools[scope.ordinal()];
}

}  // namespace

uint32_t* stream_counters(const DeviceScope& scope, void* stream) {
  cu::Handle graph = nullptr;
  const Owner owner = owner_of(stream, graph);
  return pool_of(scope).slot_of(owner, graph);
}

void reserve_counters(const DeviceScope& scope) {
  if (!is_absent(scope.ordinal())) pool_of(scope).reserve();
}

}  // namespace fulmen::gpu
