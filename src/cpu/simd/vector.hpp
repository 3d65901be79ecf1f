// Vector operations that are written once for every instruction set.
#pragma once

#include <cstddef>
#include <utility>

#include "cpu/simd/isa.hpp"

// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define FULMEN_UNROLLED _Pragma("GCC unroll 16")

namespace fulmen::cpu::FULMEN_ISA {

constexpr float kInfinity = __builtin_inff();
constexpr uint32_t kSignBit = 0x80000000;
constexpr int kLineBytes = 64;
using EveryLane = std::make_integer_sequence<int, kLanes>;

// Neither needs any alignment.
template <class Vector = Floats>
FULMEN_INLINE Vector read(const void* from) {
  Vector x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}

template <class Vector>
FULMEN_INLINE void write(void* to, Vector x) {
  __builtin_memcpy(to, &x, sizeof x);
}

// Asks for memory to be brought to the first- or second-level cache. It never faults.
template <int kLevel = 2>
FULMEN_INLINE void prefetch(const std::byte* start, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += kLineBytes) {
    __builtin_prefetch(start + offset, /*rw=*/0, /*locality=*/4 - kLevel);
  }
}

FULMEN_INLINE Floats splat(float x) { return x - Floats{}; }
FULMEN_INLINE Ints splat(int32_t x) { return x - Ints{}; }

template <int... kLane>
FULMEN_INLINE Ints count_from(int32_t first, std::integer_sequence<int, kLane...> /*lanes*/) {
  return first + Ints{kLane...};
}
FULMEN_INLINE Ints count_from(int32_t first) { return count_from(first, EveryLane{}); }

// `inside` in the lanes where begin <= key < end, and `outside` in the others.
FULMEN_INLINE Floats select_visible(Ints key, Ints begin, Ints end, Floats inside, Floats outside) {
  return key < begin ? outside : (key < end ? inside : outside);
}

// `set` in each lane n whose bit n is set, and `unset` in the others.
FULMEN_INLINE Floats select_bits(uint32_t bits, Floats set, Floats unset) {
  const auto own = bits_as<Words>(1 << count_from(0));
  return (bits & own) == own ? set : unset;
}

// Lane i of the result is lane kSource(i) of a and b laid end to end.
template <auto kSource, int... kLane>
FULMEN_INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<int, kLane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{kSource(kLane)...});
#endif
}

// Interleaves the first (kHalf = 0) or last two lanes of each four of a and b.
template <int kHalf>
constexpr int zipped(int lane) {
  return lane / 4 * 4 + 2 * kHalf + lane % 4 / 2 + lane % 2 * kLanes;
}

// Interleaves the even (kHalf = 0) or odd runs of kRun lanes of a and b.
template <int kRun, int kHalf>
constexpr int exchanged(int lane) {
  return lane / kRun % 2 == 0 ? lane + kHalf * kRun : kLanes + lane - (1 - kHalf) * kRun;
}

template <int kRun>
FULMEN_INLINE void exchange_blocks(Floats (&x)[kLanes]) {
  if constexpr (kRun < kLanes) {
    FULMEN_UNROLLED
    for (int i = 0; i < kLanes; ++i) {
      if ((i & kRun) != 0) continue;
      const Floats upper = x[i];
      const Floats lower = x[i | kRun];
      x[i] = shuffle<exchanged<kRun, 0>>(upper, lower, EveryLane{});
      x[i | kRun] = shuffle<exchanged<kRun, 1>>(upper, lower, EveryLane{});
    }
    exchange_blocks<2 * kRun>(x);
  }
}

// Transposes 4 x 4 blocks and then moves them whole, so that each shuffle is one instruction on
// every set.
FULMEN_INLINE void transpose_square(Floats (&x)[kLanes]) {
  FULMEN_UNROLLED
  for (int i = 0; i < kLanes; i += 4) {
    const Floats even_low = shuffle<zipped<0>>(x[i], x[i + 2], EveryLane{});
    const Floats even_high = shuffle<zipped<1>>(x[i], x[i + 2], EveryLane{});
    const Floats odd_low = shuffle<zipped<0>>(x[i + 1], x[i + 3], EveryLane{});
    const Floats odd_high = shuffle<zipped<1>>(x[i + 1], x[i + 3], EveryLane{});
    x[i] = shuffle<zipped<0>>(even_low, odd_low, EveryLane{});
    x[i + 1] = shuffle<zipped<1>>(even_low, odd_low, EveryLane{});
    x[i + 2] = shuffle<zipped<0>>(even_high, odd_high, EveryLane{});
    x[i + 3] = shuffle<zipped<1>>(even_high, odd_high, EveryLane{});
  }
  exchange_blocks<4>(x);
}

// Reads a square of kLanes rows and columns into x, a column to a vector.
FULMEN_INLINE void read_columns(const float* from, int64_t pitch, Floats (&x)[kLanes]) {
  FULMEN_UNROLLED
  for (int i = 0; i < kLanes; ++i) x[i] = read(from + i * pitch);
  transpose_square(x);
}

template <int kDistance>
constexpr int partner(int lane) {
  return lane ^ kDistance;
}

// Both leave their result in every lane.
template <int kDistance = kLanes / 2>
FULMEN_INLINE Floats sum_of_lanes(Floats x) {
  x += shuffle<partner<kDistance>>(x, x, EveryLane{});
  if constexpr (kDistance > 1) x = sum_of_lanes<kDistance / 2>(x);
  return x;
}

template <int kDistance = kLanes / 2>
FULMEN_INLINE Floats max_of_lanes(Floats x) {
  x = at_least(x, shuffle<partner<kDistance>>(x, x, EveryLane{}));
  if constexpr (kDistance > 1) x = max_of_lanes<kDistance / 2>(x);
  return x;
}

FULMEN_INLINE Floats from_bf16(Halves x) { return bits_as<Floats>(widen(x) << 16); }

// Rounds to the nearest, ties to even.
FULMEN_INLINE Halves to_bf16(Floats x) {
  const auto word = bits_as<Words>(x);
  const Words rounded = (word + 0x7fffU + ((word >> 16) & 1U)) >> 16;
  const Words half = (word & 0x7fffffffU) > 0x7f800000U ? Words{} + 0x7fc0U : rounded;
  return __builtin_convertvector(half, Halves);
}

}  // namespace fulmen::cpu::FULMEN_ISA
