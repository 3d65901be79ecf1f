// The online softmax of a thread's two rows, for weights that become e4m3.
//
// It does not look for the maximum first. It attempts the weights with the reference that the row
// already has. Only if one saturates does the reference move to the maximum, and the row's weights
// are taken again. A row's bits do not depend on whether its neighbours' attempts fail.
#pragma once

#include "common/softmax.cuh"
#include "hopper/forward_values.cuh"

namespace fulmen::hopper::forward {

template <int kColumns>
class EightBitSoftmax {
 public:
  using Scores = Accumulator<kColumns>;
  using Weights = Operand<kColumns / 2>;  // In the order of keys that forward_values.cuh gives V.

  // The reference is finite, so that a row with only hidden keys computes -inf - reference = -inf.
  FULMEN_INLINE void reset() {
    UNROLLED
    for (int row = 0; row < 2; ++row) reference_[row] = -0x1.fffffep127F, sum_[row] = 0.0F;
  }

  FULMEN_INLINE RowState state() const {
    return {{reference_[0], reference_[1]}, {sum_[0], sum_[1]}};
  }

  // As after reset(), a forced mend() must follow.
  FULMEN_INLINE void resume(const RowState& rows) {
    UNROLLED
    for (int row = 0; row < 2; ++row)
      reference_[row] = rows.reference[row], sum_[row] = rows.sum[row];
  }

  // `factor` is the scale times log2(e). Returns whether the attempt has failed.
  FULMEN_INLINE bool attempt(Scores& products, float factor, Weights& weights) {
    UNROLLED
    for (int row = 0; row < 2; ++row) {
      weigh(row, weights, [&](int n) { return fmaf(products.at(row, n), factor, offset_[row]); });
    }
    return saturates(weights, 0, 1);
  }

  // Takes the weights of the rows that failed again or, if `forced`, those of all rows.
  // rescale(row, factor) must apply the factor to the output so far.
  FULMEN_INLINE void mend(Scores& scores, float scale, bool forced, Weights& weights,
                          const auto& rescale) {
    UNROLLED
    for (int row = 0; row < 2; ++row) {
      const uint32_t lanes = ptx::ballot(forced || saturates(weights, row, 2));
      if (lanes == 0) continue;
      const bool has_failed = (lanes >> (ptx::lane() & 28) & 15) != 0;
      float peak = reference_[row];
      UNROLLED
      for (int n = 0; n < scores.kPerRow; ++n) {
        scores.at(row, n) = ptx::rounded_product(scores.at(row, n), scale);
        peak = fmaxf(peak, scores.at(row, n));
      }
      peak = row_max(peak);
      const float shrink = has_failed ? ptx::exp2((reference_[row] - peak) * kLog2E) : 1.0F;
      rescale(row, shrink);
      if (!has_failed) continue;
      sum_[row] *= shrink;
      reference_[row] = peak;
      // Where the fused exponent is not exact enough, every attempt must fail.
      offset_[row] = fabsf(peak) > kLargeScore ? ptx::infinity() : fmaf(-peak, kLog2E, kLogBoost);
      weigh(row, weights, [&](int n) { return fmaf(scores.at(row, n) - peak, kLog2E, kLogBoost); });
    }
  }

  FULMEN_INLINE void accept() { sum_[0] += added_[0], sum_[1] += added_[1]; }

  // Its `max` is only the reference, which serves the LSE as well.
  FULMEN_INLINE RowTotal total(int row) const {
    return {reference_[row], reference_[row], row_sum(sum_[row]) * (1 / kEightBitBoost)};
  }

 private:
  static constexpr float kLogBoost = kEightBitLogBoost;

  // Whether a byte is 0x7e, which is 448, or 0x7f, which is NaN.
  FULMEN_INLINE static bool saturates(const Weights& weights, int first, int step) {
    uint32_t carries = 0;
    UNROLLED
    for (int i = first; i < weights.kSize; i += step) carries |= weights.x[i] + 0x02020202;
    return (carries & 0x80808080) != 0;
  }

  FULMEN_INLINE void weigh(int row, Weights& weights, const auto& exponent) {
    UNROLLED
    for (int first = 0; first < Scores::kPerRow; first += 4) {
      float x[4];
      UNROLLED
      for (int n = 0; n < 4; ++n) x[n] = ptx::exp2(exponent(first + n));
      added_[row] = (first == 0 ? x[0] : added_[row] + x[0]) + x[1] + x[2] + x[3];
      weights.x[first / 2 + row] = ptx::pack_e4m3(x[0], x[1], x[2], x[3]);
    }
  }

  float reference_[2];
  float offset_[2];
  float sum_[2];    // This thread's part.
  float added_[2];  // By the latest weights.
};

}  // namespace fulmen::hopper::forward
