// The weights of a window: dropout, and their recomputation and derivative.
#pragma once

#include "common/dropout.h"
#include "cpu/kernels.hpp"
#include "cpu/simd/exponential.hpp"
#include "cpu/simd/vector.hpp"

namespace fulmen::cpu::FULMEN_ISA {

inline void draw(const Pattern& from, int32_t query, int32_t first_key, uint64_t* kept) {
  constexpr int kGroups = kCell / 4;
  const Pattern pattern = from;
  const uint32_t query_group = dropout_group(query);
  const uint32_t first_group = dropout_group(first_key);
  // The compiler vectorises this loop.
  uint32_t groups[kGroups];
  for (int g = 0; g < kGroups; ++g) groups[g] = pattern.kept(query_group, first_group + g);

  // Byte q of eights[n] is what query q keeps of the keys from 8 n on.
  uint32_t eights[kCell / 8] = {};
  FULMEN_UNROLLED
  for (int64_t g = 0; g < kGroups; ++g) {
    eights[g / 4 * 2] |= (groups[g] & 0x03030303) << g % 4 * 2;
    eights[g / 4 * 2 + 1] |= (groups[g] >> 2 & 0x03030303) << g % 4 * 2;
  }
  FULMEN_UNROLLED
  for (int q = 0; q < 4; ++q) {
    uint64_t bits = 0;
    FULMEN_UNROLLED
    for (int n = 0; n < kCell / 8; ++n) bits |= uint64_t{eights[n] >> 8 * q & 0xff} << 8 * n;
    kept[q] = bits;
  }
}

// Dropout multiplies, so a NaN that is visible spreads even if it is dropped.
FULMEN_INLINE Floats dropout_factors(const Pairs& pairs, int32_t row, int32_t column) {
  return select_bits(pairs.kept[row].from(column), splat(pairs.kept_scale), Floats{});
}

inline void drop(const Pairs& tile) {
  const Pairs pairs = tile;
  for (int32_t i = 0; i < pairs.rows; ++i) {
    float* row = pairs.s.row(i);
    for (int32_t column = pairs.columns.begin; column < pairs.columns.end; column += kLanes) {
      write(row + column, read(row + column) * dropout_factors(pairs, i, column));
    }
  }
}

inline void weigh(const Pairs& tile, const RowTerms* terms) {
  const Pairs pairs = tile;
  for (int32_t i = 0; i < pairs.rows; ++i) {
    const RowTerms row = terms[i];
    float* s = pairs.s.row(i);
    for (int32_t column = pairs.columns.begin; column < pairs.columns.end; column += kLanes) {
      const Floats p = exponential(read(s + column) - row.shift) * row.factor;
      write(s + column, select_bits(pairs.seen[i].from(column), p, Floats{}));
    }
  }
}

inline void differentiate_pairs(const Pairs& tile, const RowTerms* terms, Matrix dp, float scale,
                                Matrix derivative) {
  const Pairs pairs = tile;
  for (int32_t i = 0; i < pairs.rows; ++i) {
    const RowTerms row = terms[i];
    const KeyBits seen = pairs.seen[i];
    const bool masked = !seen.is_full();
    float* s = pairs.s.row(i);
    float* gradients = dp.row(i);
    for (int32_t column = pairs.columns.begin; column < pairs.columns.end; column += kLanes) {
      const Floats weight = exponential(read(s + column) - row.shift) * row.factor;
      Floats p = weight;
      Floats gradient = read(gradients + column);
      if (pairs.kept != nullptr) {
        const Floats factors = dropout_factors(pairs, i, column);
        p *= factors;
        gradient *= factors;
      }
      Floats ds = weight * (gradient - row.delta);
      if (derivative.data != nullptr) ds *= read(derivative.row(i) + column);
      ds *= scale;
      if (masked) {
        p = select_bits(seen.from(column), p, Floats{});
        ds = select_bits(seen.from(column), ds, Floats{});
      }
      write(s + column, p);
      write(gradients + column, ds);
    }
  }
}

}  // namespace fulmen::cpu::FULMEN_ISA
