// Exchanges within a warp. Every lane must call each of them.
#pragma once

#include "common/base.h"

namespace fulmen::ptx {

constexpr uint32_t kAllLanes = ~0U;

FULMEN_INLINE int lane() { return static_cast<int>(threadIdx.x % 32); }

// Lane 0's value. The compiler knows the result to be the same in every lane, which it must know of
// any branch around a wgmma, and which lets it keep descriptors in uniform registers.
FULMEN_INLINE int uniform(int x) { return __shfl_sync(kAllLanes, x, 0); }

FULMEN_INLINE int warp() { return uniform(static_cast<int>(threadIdx.x / 32)); }

template <class T>
FULMEN_INLINE T exchange(T x, int lane_xor) {
  return __shfl_xor_sync(kAllLanes, x, lane_xor);
}

FULMEN_INLINE uint32_t from_lane(uint32_t x, int lane) { return __shfl_sync(kAllLanes, x, lane); }

FULMEN_INLINE bool any(bool x) { return __any_sync(kAllLanes, x) != 0; }
FULMEN_INLINE uint32_t ballot(bool x) { return __ballot_sync(kAllLanes, x); }
FULMEN_INLINE void sync_warp() { __syncwarp(); }

FULMEN_INLINE int warp_min(int x) {
  asm volatile("redux.sync.min.s32 %0, %0, 0xffffffff;" : "+r"(x));
  return x;
}

FULMEN_INLINE int warp_max(int x) {
  asm volatile("redux.sync.max.s32 %0, %0, 0xffffffff;" : "+r"(x));
  return x;
}

// True in one lane, always the same one. Unlike a test of the lane number, it tells the compiler
// that a single thread runs the branch, so a TMA instruction there needs no loop over the lanes.
FULMEN_INLINE bool elect() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

}  // namespace fulmen::ptx
