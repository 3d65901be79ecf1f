// One launch: its blocks, warps and threads, and the order in which they run.
//
// Everything happens on the launching thread, as events on a made-up clock. A warp's turn is one
// event, in which each lane that can run goes on until it has to wait.
#pragma once

#include <array>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <ostream>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "problem/error.hpp"
#include "runtime/compiler.hpp"
#include "runtime/fiber.hpp"
#include "runtime/memory.hpp"

namespace emulator {

using fulmen::concat;
using Action = std::function<void()>;

constexpr int kLanes = 32;

// Asynchronous operations that are committed in groups. They finish as late as they may: in the
// wait that asks for them.
class Groups {
 public:
  void add(Action finish) { unfinished_.emplace_back(committed_, std::move(finish)); }
  void commit() { ++committed_; }
  void wait(int pending) {
    auto next = unfinished_.begin();
    for (; next != unfinished_.end() && next->first + pending < committed_; ++next) next->second();
    unfinished_.erase(unfinished_.begin(), next);
  }
  // Leaves it to the caller to finish them all.
  Action take() {
    return [taken = std::exchange(unfinished_, {})] {
      for (const auto& [group, finish] : taken) finish();
    };
  }
  bool empty() const { return unfinished_.empty(); }

 private:
  std::vector<std::pair<int64_t, Action>> unfinished_;
  int64_t committed_ = 0;
};

struct Block;
struct Warp;

struct Thread {
  Fiber fiber;
  Block* block;
  Warp* warp;
  uint32_t index;
  bool has_ended = false;
  bool follows_earlier_kernels;
  uint32_t proxy_fences = 0;
  uint32_t gathers = 0;
  Groups copies;
  Groups stores;
  // Counts the stores that have yet to land, which may outlive the thread.
  std::shared_ptr<int32_t> stores_under_way = std::make_shared<int32_t>();
};

// A warp's 16 rows of a wgmma's result, while its registers hold poison.
struct HiddenAccumulator {
  int unfinished = 0;
  int columns = 0;
  std::array<float*, kLanes> registers{};
  std::vector<float> values;
};

struct Warp {
  Thread* lanes;
  uint32_t ready = 0;  // A bit for each lane. If any is set, the warp's next turn is scheduled.
  uint32_t slowness = 1;
  int running = kLanes;
  int registers;

  // The instruction that lanes are gathering for.
  const char* instruction = nullptr;
  uint32_t arrived = 0;
  std::array<void*, kLanes> operands{};
  // A lane can be one gather() ahead of another, but not two.
  std::array<std::array<uint64_t, kLanes>, 2> gathered{};

  bool is_fenced = false;
  Groups products;
  std::map<const float*, HiddenAccumulator> accumulators;  // By lane 0's registers.
};

struct MemoryBarrier {
  int arrivals = 0;
  int missing = 0;
  int64_t bytes = 0;
  uint32_t phase = 0;
  std::vector<Thread*> waiting;
  std::vector<Action> loads;  // They land only after some thread has begun to wait.
};

struct NamedBarrier {
  int expected = 0;
  int arrived = 0;
  bool vote = false;
  bool result = false;
  uint32_t phase = 0;
  std::vector<Thread*> waiting;
};

struct Cluster {
  std::vector<Block*> blocks;  // By rank. One that has ended is null.
  NamedBarrier barrier;
};

struct Block {
  Block(uint32_t number, uint32_t thread_count, uint32_t shared_bytes)
      : index(number), threads(thread_count), warps(thread_count / kLanes), shared(shared_bytes) {}

  uint32_t index;
  std::shared_ptr<Cluster> cluster;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  int running_warps = static_cast<int>(warps.size());
  SharedMemory shared;
  std::vector<char> static_shared;                   // While another block's is in the module.
  std::map<int32_t, MemoryBarrier> memory_barriers;  // By offset.
  std::array<NamedBarrier, 16> named_barriers;
  int unfinished_loads = 0;
  int spare_registers = 0;
  std::vector<Thread*> waiting_for_registers;
};

struct Launch {
  const Kernel& kernel;
  const void* parameters;
  uint32_t blocks;
  uint32_t threads;
  uint32_t shared_bytes;
  bool early;
  uint32_t cluster_blocks;
  uint32_t resident_blocks;
  uint32_t seed;
};

class Grid {
 public:
  explicit Grid(const Launch& launch);
  Grid(const Grid&) = delete;
  Grid& operator=(const Grid&) = delete;
  ~Grid();

  // Throws a report of the first fault, or of a deadlock.
  void run();

  const Entry& entry() const { return *launch_.kernel.entry; }

  // Runs `action` after the seeded latency of an access to global memory.
  void later(Action action);

  // A failed launch puts its counters back, so that it does not spoil the launches after it.
  void remember(uint32_t* counter) { counters_.try_emplace(counter, *counter); }

  // The threads that wait for a word outside shared memory to change.
  std::vector<Thread*>& watchers(const int32_t* word) { return watchers_[word]; }

  void wake(Warp& warp, uint32_t lanes);
  void wake(std::vector<Thread*>& threads);

  // Stops the running thread until it is woken. `describe` says what it waits for.
  template <class Describe>
  void suspend(Describe describe) {
    leave();
    if (is_deadlocked_) testify(describe());
  }

  [[noreturn]] void stop(const std::string& fault);

 private:
  [[noreturn]] static void run_thread();
  void schedule(uint32_t longest_delay, Action action);
  void start_clusters();
  Block& start_block(uint32_t number);
  void end_block(Block& block);
  void take_turn(Warp& warp);
  void enter(Block& block);
  void leave();
  Thread& next_in_turn();
  [[noreturn]] void testify(const std::string& words);
  std::string hear();
  std::string describe_deadlock();
  std::string describe_threads(Block& block);

  Launch launch_;
  std::mt19937 random_;
  uint32_t latency_;
  uint64_t now_ = 0;
  std::multimap<uint64_t, Action> events_;
  std::vector<uint32_t> unstarted_;  // Clusters.
  std::list<Block> blocks_;
  Block* entered_ = nullptr;
  std::map<uint32_t*, uint32_t> counters_;
  std::map<const int32_t*, std::vector<Thread*>> watchers_;

  Fiber scheduler_;
  Warp* turn_ = nullptr;
  uint32_t turn_lanes_ = 0;  // Those still to run,
  int first_lane_ = 0;       // from this one round.

  bool is_deadlocked_ = false;
  std::string testimony_;
  std::vector<void*> calls_;
  std::map<std::vector<void*>, std::string> places_;
};

// Null outside a launch, and outside a thread.
inline Grid* grid = nullptr;
inline Thread* self = nullptr;

struct Hex {
  uint64_t value;
  friend std::ostream& operator<<(std::ostream& text, Hex x) {
    return text << "0x" << std::hex << x.value << std::dec;
  }
};

// Ends the launch.
template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void fault(const Parts&... parts) {
  grid->stop(concat(parts...));
}

// Whether this lane is the last of its warp to get here. If not, it returns when that one has
// called disperse().
bool converge(const char* instruction, void* operands);
void disperse();

// An instruction of the whole warp. The last lane to arrive calls work(operands_of), which gives
// each lane's `mine`.
template <class Operands, class Work>
void together(const char* instruction, Operands mine, Work work) {
  if (!converge(instruction, &mine)) return;
  const Warp& warp = *self->warp;
  work([&](int lane) -> Operands& { return *static_cast<Operands*>(warp.operands[lane]); });
  disperse();
}

// In sync.cpp.
Block& block_of_rank(uint32_t rank);
void land_on_barrier(Block& block, uint32_t barrier, uint32_t bytes, Action copy);
void open_if_complete(Block& block, NamedBarrier& barrier);

}  // namespace emulator
