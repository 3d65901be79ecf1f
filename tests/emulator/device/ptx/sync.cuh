// The emulator's ptx/sync.cuh.
#pragma once

#include "ptx/shared.cuh"

namespace fulmen::ptx {

struct Barrier {
  uint64_t state;
};

inline void initialize(Barrier& barrier, int arrivals) {
  emulator::initialize_barrier(shared_address(&barrier), arrivals);
}

inline void publish_barriers() { __syncthreads(); }

// Whoever waits for this arrival may run before the warp's next statement.
inline void arrive(Barrier& barrier, bool condition = true) {
  if (condition) emulator::arrive_at_barrier(shared_address(&barrier), 0);
  emulator::yield();
}

inline void arrive_after_copies(Barrier& barrier) {
  emulator::arrive_after_copies(shared_address(&barrier));
}

inline void arrive_expecting(Barrier& barrier, uint32_t bytes) {
  emulator::arrive_at_barrier(shared_address(&barrier), bytes);
}

inline bool test(const Barrier& barrier, uint32_t parity) {
  return emulator::test_barrier(shared_address(&barrier), parity);
}

inline void wait(const Barrier& barrier, uint32_t parity) {
  emulator::wait_on_barrier(shared_address(&barrier), parity);
}

inline bool any_in_block(bool x) { return emulator::meet(0, emulator::kWholeBlock, true, x); }

template <int kThreads>
void sync_named(int id) {
  emulator::meet(id, kThreads, true);
}

template <int kThreads>
void arrive_named(int id) {
  emulator::meet(id, kThreads, false);
}

template <int kCount>
void shrink_registers() {
  emulator::set_registers(kCount, false);
}

template <int kCount>
void grow_registers() {
  emulator::set_registers(kCount, true);
}

inline bool arrive_last(uint32_t* counter, uint32_t arrivals) {
  return emulator::count_and_wrap(counter, arrivals - 1) == arrivals - 1;
}

inline void set_bits(int32_t* word, int32_t bits) { *word |= bits; }

inline void let_next_kernel_start() {}

using emulator::count_and_wrap;
using emulator::wait_for_earlier_kernels;

}  // namespace fulmen::ptx
