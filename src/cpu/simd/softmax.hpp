// The softmax of a tile of scores, and its derivative.
#pragma once

#include "cpu/kernels.hpp"
#include "cpu/simd/exponential.hpp"
#include "cpu/simd/vector.hpp"

namespace fulmen::cpu::FULMEN_ISA {

// Both passes take their scores from here and round them before subtracting the maximum, so the
// largest score of a row has weight exactly 1 however large it is. The build forbids contraction.
FULMEN_INLINE Floats score(Floats dots, float scale) { return dots * scale; }

// What to subtract from the scores. A row that has seen no key yet must not compute -inf - -inf.
FULMEN_INLINE Floats shift_for(Floats max) { return max == -kInfinity ? Floats{} : max; }

// x where `query` sees the kLanes keys from the tile's `key` on, and `hidden` elsewhere.
FULMEN_INLINE Floats mask_keys(const Sight& sight, int32_t query, int32_t key, Floats x,
                               float hidden) {
  return select_visible(count_from(sight.first_key + key), splat(sight.begin[query]),
                        splat(sight.end[query]), x, splat(hidden));
}

FULMEN_INLINE bool is_clear(const Sight& sight, int32_t key, int32_t count) {
  return sight.clear.covers({sight.first_key + key, sight.first_key + key + count});
}

// Each lane is a query, so neither the maximum nor the sum crosses lanes. emit(weight) must call
// weight(key, j) once for each key and vector, and store what it returns.
template <int kVectors, class Emit>
FULMEN_INLINE void absorb_panel(const Scores& scores, const Softmax& softmax, const Emit& emit) {
  const Sight& sight = scores.sight;
  Floats max[kVectors];
  FULMEN_UNROLLED
  for (int64_t j = 0; j < kVectors; ++j) max[j] = read(softmax.max + j * kLanes);
  const auto score_at = [&](int32_t key, int64_t j, bool clear) {
    float* place = scores.dots.row(key) + j * kLanes;
    Floats s = score(read(place), scores.scale);
    if (!clear) {
      s = select_visible(splat(sight.first_key + key), read<Ints>(sight.begin + j * kLanes),
                         read<Ints>(sight.end + j * kLanes), s, splat(-kInfinity));
    }
    write(place, s);
    return s;
  };
  for (int32_t key = 0; key < scores.keys; ++key) {
    // Two keys at a time shorten the chain of maxima.
    for (; key + 2 < scores.keys && is_clear(sight, key, 2); key += 2) {
      FULMEN_UNROLLED
      for (int64_t j = 0; j < kVectors; ++j) {
        max[j] = at_least(at_least(score_at(key, j, true), score_at(key + 1, j, true)), max[j]);
      }
    }
    FULMEN_UNROLLED
    for (int64_t j = 0; j < kVectors; ++j)
      max[j] = at_least(score_at(key, j, is_clear(sight, key, 1)), max[j]);
  }

  Floats shift[kVectors];
  Floats sum[kVectors];
  FULMEN_UNROLLED
  for (int64_t j = 0; j < kVectors; ++j) {
    shift[j] = shift_for(max[j]);
    sum[j] = Floats{};
    write(softmax.shrink + j * kLanes, exponential(read(softmax.max + j * kLanes) - shift[j]));
    write(softmax.max + j * kLanes, max[j]);
  }
  emit([&](int32_t key, int64_t j) {
    const Floats p = exponential(read(scores.dots.row(key) + j * kLanes) - shift[j]);
    sum[j] += p;
    return p;
  });
  FULMEN_UNROLLED
  for (int64_t j = 0; j < kVectors; ++j) {
    float* total = softmax.sum + j * kLanes;
    write(total, multiply_add(read(total), read(softmax.shrink + j * kLanes), sum[j]));
  }
}

template <int kVectors = kPanelVectors>
void absorb_columns(const Scores& tile, const Softmax& softmax) {
  const Scores scores = tile;
  if (scores.queries == kVectors * kLanes) {
    absorb_panel<kVectors>(scores, softmax, [&](const auto& weight) {
      for (int32_t key = 0; key < scores.keys; ++key) {
        FULMEN_UNROLLED
        for (int64_t j = 0; j < kVectors; ++j)
          write(scores.dots.row(key) + j * kLanes, weight(key, j));
      }
    });
  } else if constexpr (kVectors > 1) {
    absorb_columns<kVectors - 1>(scores, softmax);
  }
}

inline void absorb_rows(const Scores& tile, const Softmax& softmax) {
  const Scores scores = tile;
  for (int32_t query = 0; query < scores.queries; ++query) {
    float* row = scores.dots.row(query);
    const Floats old_max = splat(softmax.max[query]);
    Floats max = old_max;
    for (int32_t key = 0; key < scores.keys; key += kLanes) {
      Floats s = score(read(row + key), scores.scale);
      if (!is_clear(scores.sight, key, kLanes)) {
        s = mask_keys(scores.sight, query, key, s, -kInfinity);
      }
      write(row + key, s);
      max = at_least(s, max);
    }
    max = max_of_lanes(max);

    const Floats shift = shift_for(max);
    Floats sum{};
    for (int32_t key = 0; key < scores.keys; key += kLanes) {
      const Floats p = exponential(read(row + key) - shift);
      write(row + key, p);
      sum += p;
    }
    const float shrink = exponential(old_max - shift)[0];
    softmax.max[query] = max[0];
    softmax.sum[query] = softmax.sum[query] * shrink + sum_of_lanes(sum)[0];
    softmax.shrink[query] = shrink;
  }
}

struct Derivative {
  Floats p;
  Floats ds;
};

template <bool kMasked>
FULMEN_INLINE Derivative derivative_at(const Scores& scores, RowTerms row, Matrix dp, int32_t query,
                                       int32_t key) {
  const Floats s = score(read(scores.dots.row(query) + key), scores.scale);
  const Floats p = exponential(s - row.shift) * row.factor;
  const Floats ds = p * (read(dp.row(query) + key) - row.delta) * scores.scale;
  if constexpr (!kMasked) return {p, ds};
  return {mask_keys(scores.sight, query, key, p, 0), mask_keys(scores.sight, query, key, ds, 0)};
}

template <bool kMasked>
void differentiate_tile(const Scores& tile, const RowTerms* terms, Matrix dp) {
  const Scores scores = tile;
  for (int32_t query = 0; query < scores.queries; ++query) {
    const RowTerms row = terms[query];
    for (int32_t key = 0; key < scores.keys; key += kLanes) {
      const Derivative x = derivative_at<kMasked>(scores, row, dp, query, key);
      write(scores.dots.row(query) + key, x.p);
      write(dp.row(query) + key, x.ds);
    }
  }
}

inline void differentiate(const Scores& scores, const RowTerms* terms, Matrix dp) {
  if (is_clear(scores.sight, 0, scores.keys)) {
    differentiate_tile<false>(scores, terms, dp);
  } else {
    differentiate_tile<true>(scores, terms, dp);
  }
}

}  // namespace fulmen::cpu::FULMEN_ISA
