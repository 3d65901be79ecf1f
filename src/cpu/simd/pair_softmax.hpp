// The softmax of a panel and its derivative, leaving the weights in bf16 pairs.
#pragma once

#include "cpu/simd/pairs.hpp"
#include "cpu/simd/softmax.hpp"

namespace fulmen::cpu::FULMEN_ISA {

template <int kVectors>
void absorb_paired_panel(const Scores& tile, const Softmax& softmax) {
  const Scores scores = tile;
  absorb_panel<kVectors>(scores, softmax, [&](const auto& weight) {
    const auto pair = [&](int32_t key, bool has_second) {
      FULMEN_UNROLLED
      for (int64_t j = 0; j < kVectors; ++j) {
        const Floats first = weight(key, j);
        const Floats second = has_second ? weight(key + 1, j) : Floats{};
        write(scores.dots.row(key >> 1) + j * kLanes, pair_across(first, second));
      }
    };
    for (int32_t key = 0; key + 1 < scores.keys; key += 2) {
      if (key % 4 == 0) look_ahead(scores.lookahead, 1);
      pair(key, true);
    }
    if (scores.keys % 2 != 0) pair(scores.keys - 1, false);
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
