// The emulator's ptx/warp.cuh.
#pragma once

#include "common/base.h"
#include "machine.h"

namespace fulmen::ptx {

constexpr uint32_t kAllLanes = ~0U;

inline int lane() { return static_cast<int>(threadIdx.x % 32); }

// These read the emulator's own memory, which the checks on a kernel's accesses would refuse.
#define EMULATOR_UNCHECKED __attribute__((no_sanitize("kernel-address")))

EMULATOR_UNCHECKED inline int uniform(int x) {
  return static_cast<int>(emulator::gather("uniform", x)[0]);
}

inline int warp() { return uniform(static_cast<int>(threadIdx.x / 32)); }

template <class T>
EMULATOR_UNCHECKED T exchange(T x, int lane_xor) {
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &x, sizeof(T));
  bits = emulator::gather("exchange", bits)[(lane() ^ lane_xor) % 32];
  __builtin_memcpy(&x, &bits, sizeof(T));
  return x;
}

EMULATOR_UNCHECKED inline uint32_t from_lane(uint32_t x, int lane) {
  return static_cast<uint32_t>(emulator::gather("from_lane", x)[lane & 31]);
}

EMULATOR_UNCHECKED inline uint32_t ballot(bool x) {
  const uint64_t* votes = emulator::gather("ballot", x ? 1 : 0);
  uint32_t bits = 0;
  for (int i = 0; i < 32; ++i) bits |= votes[i] << i;
  return bits;
}

inline bool any(bool x) { return ballot(x) != 0; }
inline void sync_warp() { emulator::gather("sync_warp", 0); }

EMULATOR_UNCHECKED inline int warp_min(int x) {
  const uint64_t* all = emulator::gather("warp_min", x);
  for (int i = 0; i < 32; ++i) x = lesser(x, static_cast<int>(all[i]));
  return x;
}

EMULATOR_UNCHECKED inline int warp_max(int x) {
  const uint64_t* all = emulator::gather("warp_max", x);
  for (int i = 0; i < 32; ++i) x = greater(x, static_cast<int>(all[i]));
  return x;
}

#undef EMULATOR_UNCHECKED

// Not lane 0, which the instruction does not promise.
inline bool elect() {
  emulator::gather("elect", 0);
  return lane() == 11;
}

}  // namespace fulmen::ptx
