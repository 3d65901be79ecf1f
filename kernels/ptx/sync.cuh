// Synchronisation of warps, of blocks and of kernels.
#pragma once

#include "ptx/shared.cuh"

namespace fulmen::ptx {

// An mbarrier in shared memory. A phase completes when all its arrivals and all the bytes that they
// announced have come.
struct Barrier {
  uint64_t state;
};

FULMEN_INLINE void initialize(Barrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(arrivals)
               : "memory");
}

// Makes initialised barriers visible to TMA and to all threads. Every thread of the block calls it.
FULMEN_INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
}

// Predicated, since a branch between a wgmma and its wait can make ptxas serialise them.
FULMEN_INLINE void arrive(Barrier& barrier, bool condition = true) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
          shared_address(&barrier)),
      "r"(static_cast<uint32_t>(condition))
      : "memory");
}

// Arrives once every cp.async that this thread has started has landed. It does not block.
FULMEN_INLINE void arrive_after_copies(Barrier& barrier) {
  asm volatile(
      "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier))
      : "memory");
}

FULMEN_INLINE void arrive_expecting(Barrier& barrier, uint32_t bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
      "r"(bytes)
      : "memory");
}

// Blocks until the barrier has completed the phase with this parity. A fresh barrier counts as
// having completed parity 1. try_wait can time out, hence the loop, which is inside the assembly so
// that the compiler does not take what follows for divergent code.
FULMEN_INLINE void wait(const Barrier& barrier, uint32_t parity) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "  @!done bra again; }" ::"r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
#else
  // This test returns at once. The sleep leaves the scheduler to the warp that is waited for.
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "  @!done nanosleep.u32 20; @!done bra again; }" ::"r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
#endif
}

// Whether wait() would return at once. If so, it takes wait()'s place.
FULMEN_INLINE bool test(const Barrier& barrier, uint32_t parity) {
  uint32_t done;
  asm volatile(
      "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, "
      "p; }"
      : "=r"(done)
      : "r"(shared_address(&barrier)), "r"(parity)
      : "memory");
  return done != 0;
}

// A __syncthreads() that tells whether any thread's `x` is true.
FULMEN_INLINE bool any_in_block(bool x) { return __syncthreads_or(x) != 0; }

// Named barriers 1 to 15, on which `kThreads` threads meet. Number 0 is __syncthreads().
template <int kThreads>
FULMEN_INLINE void sync_named(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

template <int kThreads>
FULMEN_INLINE void arrive_named(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

// Moves registers between warpgroups. A request blocks until others have given up enough.
template <int kCount>
FULMEN_INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
FULMEN_INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Returns the counter and adds one to it, or sets it to 0 if it had reached `last`.
FULMEN_INLINE uint32_t count_and_wrap(uint32_t* counter, uint32_t last) {
  return atomicInc(counter, last);
}

// Counts one of `arrivals`. It is true for the last, which sets the counter back to 0, and sees
// what barriers have put ahead of each of the other calls in its block.
FULMEN_INLINE bool arrive_last(uint32_t* counter, uint32_t arrivals) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(arrivals - 1)
               : "memory");
  return before == arrivals - 1;
}

FULMEN_INLINE void set_bits(int32_t* word, int32_t bits) { atomicOr(word, bits); }

// Lets the next kernel in the stream take up SMs as they come free, if it was launched for that.
FULMEN_INLINE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// Blocks until the kernel ahead in the stream has ended and its writes can be seen.
FULMEN_INLINE void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

}  // namespace fulmen::ptx
