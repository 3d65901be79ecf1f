// A forward consumer's product of the weights with V, summed over the blocks of an item.
#pragma once

#include "hopper/forward_loader.cuh"
#include "hopper/mma.cuh"

namespace fulmen::hopper::forward {

using Scores = Accumulator<kKeyTile>;
using Sums = Accumulator<kConfig.v_dim>;

template <bool kInEightBits>
class Output {
 public:
  Sums sums;

  FULMEN_INLINE void set_weights(const Scores& weights) { weights_ = narrow<kElement>(weights); }
  // Before any product that is to run beside this one.
  FULMEN_INLINE void prepare() { pin(sums), pin(weights_); }
  FULMEN_INLINE void start(const auto& v) { start_update<kElement>(sums, weights_, v); }
  FULMEN_INLINE void finish(const float& /*v_scale*/) { hopper::finish<0>(sums); }

 private:
  Operand<kKeyTile> weights_;
};

// FP8 tensor cores keep about 14 bits of a sum, too few for a long row. So they sum only one block,
// and the CUDA cores add that to the rest.
template <>
class Output<true> {
 public:
  Sums sums;

  // In the order of keys that forward_values.cuh gives V.
  FULMEN_INLINE void set_weights(Scores& weights) {
    UNROLLED
    for (int i = 0; i < weights_.kSize; ++i) {
      const auto at = [&](int n) { return weights.at(i % 2, i / 2 * 4 + n); };
      weights_.x[i] = ptx::pack_e4m3(at(0), at(1), at(2), at(3));
    }
  }
  FULMEN_INLINE void prepare() { pin(weights_); }
  FULMEN_INLINE void start(const auto& v) { start_e4m3_product(block_, weights_, v); }

  // Afterwards every lane is done with V and its scale.
  FULMEN_INLINE void finish(const float& v_scale) {
    const float factor = v_scale;
    ptx::sync_warp();
    hopper::finish<0>(block_);
    UNROLLED
    for (int i = 0; i < sums.kSize; ++i) sums.x[i] = fmaf(block_.x[i], factor, sums.x[i]);
  }

 private:
  Operand<kKeyTile / 2> weights_;
  Sums block_;
};

}  // namespace fulmen::hopper::forward
