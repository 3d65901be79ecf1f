// The forward kernel's consumer for e4m3 inputs.
//
// Its products take half as long as those of 16 bits, so the exponentials set the pace, and no
// warpgroup should wait for scores. Each half of a block's scores is replaced by that of the next
// block as soon as it has become weights.
#pragma once

#include "hopper/forward_output.cuh"

namespace fulmen::hopper::forward {

// A template, so that only the kind of consumer that runs is compiled.
template <class Shared>
class EightBitConsumer {
 public:
  FULMEN_INLINE EightBitConsumer(const ForwardParameters& p, Shared& shared, int warp)
      : p_(p),
        shared_(shared),
        queries_(shared.q, shared.q_gates),
        keys_(shared.k, shared.k_gates),
        values_(shared.v, shared.v_gates),
        warp_row_(warp * kWarpRows) {}

  FULMEN_INLINE void run() {
    for_each_item(shared_.queue, [&](const Item& item) {
      begin_item(item);
      ROLLED
      while (block_ > 0) take_step(item);
      end_item(item);
    });
    wait_for_stores();
  }

 private:
  using Softmax = BasicSoftmax<true>;
  using Half = Accumulator<kKeyTile / 2>;
  using HalfWeights = Operand<kKeyTile / 4>;

  FULMEN_INLINE Half& half(int n) { return reinterpret_cast<Half&>(s_.x[n * Half::kSize]); }

  FULMEN_INLINE void begin_item(const Item& item) {
    block_ = ptx::uniform(item.blocks) - 1;
    full_blocks_ = {ptx::uniform(item.full_blocks.begin), ptx::uniform(item.full_blocks.end)};
    q_scale_ = p_.q_scales.at(item.sequence, item.head, item.first_query + warp_row_);
    queries_.acquire();
    const auto& k = acquire_keys();
    start_scores(0, k);
    start_scores(1, k);
    o_.clear();
    part_.clear();
    part_scales_[0] = part_scales_[1] = 0.0F;
    finish<0>(s_);
    settle<true>(item);
  }

  // At its start and its end, s_ holds settled products and part_ the P V of the block before.
  FULMEN_INLINE void take_step(const Item& item) {
    --block_;
    const auto& k = acquire_keys();
    const auto& v = values_.acquire();
    add_part();
    weigh(0);
    pin(o_), pin(half(1));
    start_scores(0, k);
    start_part<0>(v);
    pin(half(1));
    weigh(1);
    start_scores(1, k);
    start_part<1>(v);
    read_value_scale();
    finish<1>(s_);
    settle<false>(item);
    softmax_.rescale(o_, part_scales_);
    finish_part();
  }

  FULMEN_INLINE void end_item(const Item& item) {
    queries_.release();
    const auto& v = values_.acquire();
    add_part();
    weigh(0);
    weigh(1);
    pin(o_);
    start_part<0>(v);
    start_part<1>(v);
    read_value_scale();
    RowTotal totals[2] = {softmax_.total(0, 1.0F), softmax_.total(1, 1.0F)};
    finish_part();
    add_part();
    write_output(p_, shared_, item, warp_row_, o_, totals);
  }

  FULMEN_INLINE const auto& acquire_keys() {
    const auto& k = keys_.acquire();
    scale_ = p_.scale * q_scale_ * shared_.k_scales[keys_.stage()];
    is_plain_ = !ptx::any(!is_fusable(scale_) || !full_blocks_.contains(block_));
    return k;
  }

  FULMEN_INLINE void start_scores(int n, const auto& k) {
    start_e4m3_product(half(n), queries_.slot(), warp_row_ & -kGroupRows, k, n * kKeyTile / 2);
  }

  template <bool kFirst>
  FULMEN_INLINE void settle(const Item& item) {
    keys_.release();
    if (!is_plain_) {
      if (ptx::any(!is_fusable(scale_))) {
        s_.for_each([&](int /*row*/, int /*n*/, float& x) { x = ptx::rounded_product(x, scale_); });
        scale_ = 1.0F;
      }
      hide_outside_band(p_, item, warp_row_, item.first_key + block_ * kKeyTile, s_);
    }
    exponent_ = softmax_.template settle<kFirst>(s_, scale_);
  }

  // In the order of keys that forward_values.cuh gives V.
  FULMEN_INLINE void weigh(int n) {
    softmax_.exponentiate(half(n), exponent_);
    UNROLLED
    for (int i = 0; i < HalfWeights::kSize; ++i) {
      const auto at = [&](int column) { return half(n).at(i % 2, i / 2 * 4 + column); };
      weights_[n].x[i] = ptx::pack_e4m3(at(0), at(1), at(2), at(3));
    }
    pin(weights_[n]);
  }

  // FP8 tensor cores keep about 14 bits of a sum, too few for a long row. So they sum only one
  // block, and the CUDA cores add that part to the rest.
  template <int kHalf>
  FULMEN_INLINE void start_part(const auto& v) {
    start_e4m3_update<kHalf>(part_, weights_[kHalf], v);
  }

  FULMEN_INLINE void read_value_scale() {
    part_scales_[0] = part_scales_[1] = shared_.v_scales[values_.stage()];
  }

  FULMEN_INLINE void finish_part() {
    ptx::sync_warp();
    finish<0>(part_);
    values_.release();
  }

  FULMEN_INLINE void add_part() {
    o_.for_each(
        [&](int row, int n, float& x) { x = fmaf(part_.at(row, n), part_scales_[row], x); });
  }

  const ForwardParameters& p_;
  Shared& shared_;
  Ring<QueryTile, kConfig.q_stages> queries_;
  Ring<KeyTile, kConfig.kv_stages> keys_;
  Ring<ValueTile, kConfig.kv_stages> values_;
  int warp_row_;

  int block_;  // That s_ belongs to, as do scale_ and is_plain_.
  Span full_blocks_;
  float q_scale_;
  float scale_;
  bool is_plain_;  // It needs no mask, and its scale can go into the exponent.
  Softmax softmax_;
  Softmax::Exponent exponent_;
  Scores s_;
  HalfWeights weights_[2];
  Sums part_;
  float part_scales_[2];
  Sums o_;
};

}  // namespace fulmen::hopper::forward
