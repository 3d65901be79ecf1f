// What code shared by the host compiler and NVRTC may assume. NVRTC has no standard headers, and
// is run with -default-device, so plain functions serve both.
#pragma once

#ifdef __CUDACC_RTC__
using int32_t = int;
using int64_t = long long;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;
#define FULMEN_INLINE __forceinline__
#define FULMEN_NOINLINE __noinline__
#else
#include <cstdint>
// Always inlined, so that the linker cannot pick a copy built for another instruction set.
#define FULMEN_INLINE inline __attribute__((always_inline))
#define FULMEN_NOINLINE inline __attribute__((noinline))
#endif

namespace fulmen {

template <class T>
FULMEN_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FULMEN_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
FULMEN_INLINE constexpr T clamp(T x, T low, T high) {
  return lesser(greater(x, low), high);
}

// For a >= 0 and b > 0.
template <class T>
FULMEN_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
FULMEN_INLINE constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}

}  // namespace fulmen
