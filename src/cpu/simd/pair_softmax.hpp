// The softmax of a panel and its derivative, leaving the weights in bf16 pairs.
#pragma once

#include "cpu/simd/pairs.hpp"
#include "cpu/simd/softmax.hpp"

namespace fulmen::cpu::FULMEN_ISA {

// A quicker pair_across(), which rounds ties up. It may lose a NaN, but the row's sum keeps that.
FULMEN_INLINE Floats pair_weights(Floats a, Floats b) {
  return pair_halves<1>(bits_as<Words>(a) + 0x8000U, bits_as<Words>(b) + 0x8000U);
}

// The weights of kKeys keys, all found before any is stored so that their steps overlap.
template <int kKeys, int kVectors, class Weight>
FULMEN_INLINE void store_weights(Matrix to, int32_t key, const Weight& weight) {
  Floats p[kKeys + kKeys % 2][kVectors]{};
  FULMEN_UNROLLED
  for (int i = 0; i < kKeys; ++i) {
    FULMEN_UNROLLED
    for (int64_t j = 0; j < kVectors; ++j) p[i][j] = weight(key + i, j);
  }
  FULMEN_UNROLLED
  for (int i = 0; i < kKeys; i += 2) {
    FULMEN_UNROLLED
    for (int64_t j = 0; j < kVectors; ++j) {
      write(to.row((key + i) >> 1) + j * kLanes, pair_weights(p[i][j], p[i + 1][j]));
    }
  }
}

template <int kVectors>
__attribute__((flatten)) void absorb_paired_panel(const Scores& tile, const Softmax& softmax) {
  const Scores scores = tile;
  absorb_panel<kVectors>(scores, softmax, [&](const auto& weight) {
    int32_t key = 0;
    for (; key + 4 <= scores.keys; key += 4) {
      look_ahead(scores.lookahead, 1);
      store_weights<4, kVectors>(scores.dots, key, weight);
    }
    if (key + 2 <= scores.keys) store_weights<2, kVectors>(scores.dots, key, weight);
    if (scores.keys % 2 != 0) store_weights<1, kVectors>(scores.dots, scores.keys - 1, weight);
  });
  pad_run(scores.dots, scores.keys, kVectors * kLanes);
}

inline void absorb_paired(const Scores& scores, const Softmax& softmax) {
  (scores.queries == kLanes ? absorb_paired_panel<1> : absorb_paired_panel<2>)(scores, softmax);
}

template <bool kMasked, int kVectors>
void differentiate_paired_panel(const Scores& tile, const RowTerms* terms, Matrix dp, Matrix ds) {
  const Scores scores = tile;
  for (int32_t query = 0; query < scores.queries; query += 2) {
    if (query % 4 == 0) look_ahead(scores.lookahead, 1);
    Derivative x[2][2]{};
    FULMEN_UNROLLED
    for (int i = 0; i < 2; ++i) {
      if (query + i == scores.queries) break;
      FULMEN_UNROLLED
      for (int j = 0; j < kVectors; ++j) {
        x[i][j] = derivative_at<kMasked>(scores, terms[query + i], dp, query + i, j * kLanes);
      }
      write(ds.row(query + i), pair_along(x[i][0].ds, x[i][1].ds));
    }
    FULMEN_UNROLLED
    for (int64_t j = 0; j < kVectors; ++j) {
      write(scores.dots.row(query / 2) + j * kLanes, pair_across(x[0][j].p, x[1][j].p));
      write(dp.row(query / 2) + j * kLanes, pair_across(x[0][j].ds, x[1][j].ds));
    }
  }
  pad_run(scores.dots, scores.queries, kVectors * kLanes);
  pad_run(dp, scores.queries, kVectors * kLanes);
}

inline void differentiate_paired(const Scores& scores, const RowTerms* terms, Matrix dp,
                                 Matrix ds) {
  if (scores.keys == kLanes) {
    differentiate_paired_panel<true, 1>(scores, terms, dp, ds);
  } else if (is_clear(scores.sight, 0, scores.keys)) {
    differentiate_paired_panel<false, 2>(scores, terms, dp, ds);
  } else {
    differentiate_paired_panel<true, 2>(scores, terms, dp, ds);
  }
}

constexpr PairKernels make_pair_table(void (*multiply_pairs)(const Product&),
                                      void (*hold)(bool) = nullptr) {
  return {.load = load_pairs,
          .pair_columns = pair_columns,
          .pair_rows = pair_rows,
          .pair_values = pair_values,
          .multiply = multiply_pairs,
          .add_non_finite = add_non_finite,
          .hold = hold,
          .absorb_columns = absorb_paired,
          .differentiate = differentiate_paired};
}

}  // namespace fulmen::cpu::FULMEN_ISA
