// Rotates rows by angles that it works out itself. The compiler vectorises these loops.
#pragma once

#include "cpu/simd/vector.hpp"

namespace fulmen::cpu::FULMEN_ISA {

constexpr int32_t kPairsAtOnce = 64;

// Pair r is first[r * kStep] and second[r * kStep].
template <int kStep>
FULMEN_INLINE void rotate_pairs(const uint32_t* phases, int32_t pairs, float* __restrict first,
                                float* __restrict second) {
  for (int64_t r = 0; r < pairs; ++r)
    Turn::by(phases[r]).apply(first[r * kStep], second[r * kStep]);
}

inline void rotate(const Rates& rates, int32_t first_position, int32_t rows, Matrix matrix) {
  for (int32_t first = 0; first < rates.pairs; first += kPairsAtOnce) {
    const int32_t pairs = lesser(rates.pairs - first, kPairsAtOnce);
    uint64_t steps[kPairsAtOnce];
    uint64_t angles[kPairsAtOnce];
    for (int32_t r = 0; r < pairs; ++r) {
      steps[r] = rates.of(first + r);
      angles[r] = steps[r] * static_cast<uint64_t>(int64_t{first_position});
    }
    for (int32_t i = 0; i < rows; ++i) {
      uint32_t phases[kPairsAtOnce];
      for (int32_t r = 0; r < pairs; ++r) {
        phases[r] = static_cast<uint32_t>(angles[r] >> 32);
        angles[r] += steps[r];
      }
      float* row = matrix.row(i) + rates.first_column + first;
      rates.interleaved ? rotate_pairs<2>(phases, pairs, row + first, row + first + 1)
                        : rotate_pairs<1>(phases, pairs, row, row + rates.pairs);
    }
  }
}

}  // namespace fulmen::cpu::FULMEN_ISA
