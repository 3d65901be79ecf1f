// The Hopper forward kernel, for the ForwardConfig named kConfig. docs/hopper.md has its design.
//
// The first warpgroup schedules and loads. Each of the others owns 64 queries of the current item
// and walks its key blocks from last to first. One software pipeline runs across all of a block's
// items: the first Q K^T of an item is issued beside the last P V of the item before.
#pragma once

#include "common/hooks.cuh"
#include "hopper/forward_output.cuh"

namespace fulmen::hopper::forward {

constexpr int kProducerRegisters = kEightBit ? 24 : kConsumers == 2 ? 40 : 32;
constexpr int kConsumerRegisters = kEightBit ? 240 : kConsumers == 2 ? 232 : 160;
constexpr bool kScaleFirst = kConfig.scale_first || kFeatures.has_terms();

class Consumer {
 public:
  FULMEN_INLINE Consumer(const ForwardParameters& p, Shared& shared, int warp)
      : p_(p),
        shared_(shared),
        queries_(shared.q, shared.q_gates),
        keys_(shared.k, shared.k_gates),
        values_(shared.v, shared.v_gates),
        items_(shared.queue.cursor()),
        turns_(warp / 4),
        warp_row_(warp * kWarpRows) {}

  FULMEN_INLINE void run() {
    if (!begin_item(items_.acquire())) return;
    output_.sums.clear();
    start_scores(acquire_keys());
    draw_pattern(items_.slot());
    finish<0>(s_);
    absorb<true>(items_.slot());
    output_.set_weights(s_);

    while (true) {
      // The weights belong to the block before. Their product with V runs on the tensor cores while
      // this block's softmax runs on the CUDA cores.
      ROLLED
      while (block_ > 0) {
        --block_;
        start_scores_and_output(items_.slot());
        absorb<false>(items_.slot());
        finish_output();
        output_.set_weights(s_);
        softmax_.rescale(output_.sums);
      }

      RowTotal totals[2] = {softmax_.total(0, scale()), softmax_.total(1, scale())};
      auto next = items_;
      next.advance();
      if (!begin_item(next.acquire())) {
        output_.prepare();
        output_.start(values_.acquire());
        finish_output();
        write_output(totals);
        break;
      }
      start_scores_and_output(next.slot());
      absorb<true>(next.slot());
      finish_output();
      output_.set_weights(s_);
      write_output(totals);
      output_.sums.clear();
    }
    wait_for_stores();
  }

 private:
  FULMEN_INLINE float scale() const { return kScaleFirst ? 1.0F : p_.scale; }

  FULMEN_INLINE int first_key(const Item& item) const {
    return kMapped ? found_.first_key : item.first_key + block_ * kKeyTile;
  }
  FULMEN_INLINE Hooks<kFeatures, kKeyTile, false> hooks(const Item& item) const {
    return {p_.features, item.place(), item.first_query + warp_row_, first_key(item)};
  }

  FULMEN_INLINE bool begin_item(const Item& item) {
    if (ptx::uniform(item.is_end)) return false;
    block_ = ptx::uniform(item.blocks) - 1;
    full_blocks_ = {ptx::uniform(item.full_blocks.begin), ptx::uniform(item.full_blocks.end)};
    if constexpr (kEightBit) {
      q_scale_ = p_.q_scales.at(item.sequence, item.head, item.first_query + warp_row_);
    }
    queries_.acquire();
    return true;
  }

  FULMEN_INLINE const KeyTile& acquire_keys() {
    const KeyTile& k = keys_.acquire();
    if constexpr (kMapped) {
      const Block& block = shared_.blocks[keys_.stage()];
      found_ = {ptx::uniform(block.first_key), ptx::uniform(block.is_full)};
    }
    if constexpr (kEightBit) k_scale_ = shared_.k_scales[keys_.stage()];
    return k;
  }

  // It needs no scores, so it fills the wait for them.
  FULMEN_INLINE void draw_pattern(const Item& item) {
    if constexpr (kFeatures.dropout == DropoutSource::kDrawn) {
      drawn_ = hooks(item).drawn(p_.geometry.heads);
      pin(drawn_);
    }
  }

  FULMEN_INLINE void start_scores(const auto& k) {
    const int row = warp_row_ & -kGroupRows;
    if constexpr (kEightBit) {
      start_e4m3_product(s_, queries_.slot(), row, k);
    } else {
      start_product_with_transpose<kElement>(s_, queries_.slot(), row, k);
    }
  }

  // Returns when the scores are there.
  FULMEN_INLINE void start_scores_and_output(const Item& item) {
    const KeyTile& k = acquire_keys();
    output_.prepare();
    turns_.take();
    start_scores(k);
    output_.start(values_.acquire());
    turns_.pass();
    draw_pattern(item);
    finish<1>(s_);
  }

  FULMEN_INLINE void finish_output() {
    output_.finish(shared_.v_scales[values_.stage()]);
    values_.release();
  }

  // From products to weights.
  template <bool kFirst>
  FULMEN_INLINE void absorb(const Item& item) {
    keys_.release();
    if (block_ == 0) queries_.release();
    const float scale = kEightBit ? apply_scales() : this->scale();
    if constexpr (kScaleFirst) {
      hooks(item).scale_and_cap(s_, p_.scale);
      hooks(item).add_terms(s_, [&] { add_first_bias(shared_, item); });
    }
    if (kMapped ? found_.is_full == 0 : !full_blocks_.contains(block_)) mask(item);
    softmax_.absorb<kFirst>(s_, scale);
    if constexpr (kFeatures.dropout == DropoutSource::kDrawn) keep_only(s_, drawn_, 0.0F);
    if constexpr (kFeatures.dropout == DropoutSource::kGiven)
      keep_only(s_, hooks(item).given(), 0.0F);
  }

  // Those of 8-bit inputs, which only the device can read. Returns the factor left to the softmax.
  FULMEN_INLINE float apply_scales() {
    const float factor = scale() * q_scale_ * k_scale_;
    if (!ptx::any(!is_fusable(factor))) return factor;
    s_.for_each([&](int /*row*/, int /*n*/, float& x) { x = ptx::rounded_product(x, factor); });
    return 1.0F;
  }

  FULMEN_INLINE void add_first_bias(BiasStaging<false>& /*none*/, const Item& item) {
    hooks(item).add_bias<0>(s_);
  }

  // The bias's ring moves in step with K's, and has no position of its own.
  FULMEN_INLINE void add_first_bias(BiasStaging<true>& staging, const Item& /*item*/) {
    auto ring = keys_.behind(staging.bias, shared_.bias_gates);
    add_bias<kElement, false>(s_, ring.acquire(), warp_row_, p_.features.terms.biases[0].scale);
    ptx::sync_warp();
    ring.release();
  }

  FULMEN_INLINE void mask(const Item& item) {
    if constexpr (kMapped) keep_only(s_, hooks(item).shown(), -ptx::infinity());
    const int first = first_key(item);
    UNROLLED
    for (int row = 0; row < 2; ++row) {
      const int query = item.first_query + warp_row_ + row_in_warp(row);
      const Span keys = visible_keys(kConfig.ranges, p_.geometry, item.band, item.queries, query);
      hide_outside(s_, row, {keys.begin - first, greater(keys.end, 0) - first});
    }
  }

  FULMEN_INLINE void write_output(RowTotal (&totals)[2]) {
    const Item& item = items_.slot();
    const Place<kPacked> place{item.queries, item.head, item.first_query + warp_row_,
                               item.first_column()};
    Sums& o = output_.sums;
    const bool is_empty[2] = {totals[0].is_empty(), totals[1].is_empty()};
    normalise<kFeatures>(o, totals, p_.features, item.head);
    if constexpr (kFeatures.wide) {
      o.for_each([&](int row, int /*n*/, float& x) { x = is_empty[row] ? 0.0F : x; });
      store_rows<float>(p_.out, place, o);
    } else {
      auto out = narrow<kElement>(o);
      UNROLLED
      for (int i = 0; i < out.kSize; ++i) out.x[i] = is_empty[i % 2] ? 0 : out.x[i];
      store(shared_, place, out);
    }

    // Lanes 0 and 1 of a quad each report one of its rows.
    const int row = ptx::lane() % 4;
    const int query = place.token + row_in_warp(row);
    if (row < 2 && query < place.extent.length && place.column == 0) {
      const RowTotal total = row == 0 ? totals[0] : totals[1];
      total.write(p_.statistics, place.extent.batch, place.extent.start + query, place.head);
    }
    ptx::sync_warp();
    items_.release();
  }

  FULMEN_INLINE void store(Staging<true>& staging, const Place<kPacked>& place,
                           const Operand<kConfig.v_dim>& out) const {
    wait_for_stores();
    start_store(p_.out_map, place, staging.o, warp_row_, out);
  }

  FULMEN_INLINE void store(Staging<false>& /*none*/, const Place<kPacked>& place,
                           const Operand<kConfig.v_dim>& out) const {
    store_rows<uint16_t>(p_.out, place, out);
  }

  const ForwardParameters& p_;
  Shared& shared_;
  Ring<QueryTile, kConfig.q_stages> queries_;
  Ring<KeyTile, kConfig.kv_stages> keys_;
  Ring<ValueTile, kConfig.kv_stages> values_;
  WorkQueue<Item>::Cursor items_;  // At the item that output_ belongs to.
  Turns<kConsumers> turns_;
  int warp_row_;

  int block_;  // That s_ belongs to.
  Span full_blocks_;
  Block found_;  // With a map, in place of what follows from the two above.
  DrawnBits<kKeyTile, false> drawn_;
  float q_scale_;
  float k_scale_;
  BasicSoftmax<kEightBit> softmax_;
  Scores s_;
  Output<kEightBit> output_;
};

extern "C" __global__ __launch_bounds__(kConfig.threads(), 1) void fulmen_forward(
    const __grid_constant__ ForwardParameters p) {
  auto& shared = ptx::dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    shared.q_gates.initialize(1, 4 * kConsumers);
    shared.k_gates.initialize(1, 4 * kConsumers);
    shared.v_gates.initialize(1, 4 * kConsumers);
    if (kConfig.staged_bias) shared.bias_gates.initialize(1, 4 * kConsumers);
    shared.queue.initialize((kConfig.staged_bias ? 3 : 2) + 4 * kConsumers);
  }
  ptx::publish_barriers();

  const int warp = ptx::warp();
  if (warp < 4) {
    ptx::shrink_registers<kProducerRegisters>();
    if (warp == 0) schedule(p, shared);
    if (warp == 1) load_keys(p, shared);
    if (warp == 2) load_values(p, shared);
    if (warp == 3) load_bias(p, shared);
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    Consumer(p, shared, warp - 4).run();
  }
}

}  // namespace fulmen::hopper::forward
