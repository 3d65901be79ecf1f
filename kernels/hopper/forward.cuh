// The Hopper forward kernel, for the ForwardConfig named kConfig. docs/hopper.md has its design.
//
// The first warpgroup, or two, schedule and load. Each of the others owns 64 queries of the current
// item and walks its key blocks from last to first. With 16 bits, one software pipeline runs across
// all of a block's items: the first Q K^T of an item is issued beside the last P V of the item
// before.
#pragma once

#include "hopper/forward_e4m3.cuh"

namespace fulmen::hopper::forward {

constexpr int kProducerWarps = 4 * kConfig.producers();
constexpr int kProducerRegisters = kEightBit ? 24 : kLoaders > 1 ? 48 : kConsumers == 2 ? 40 : 32;
constexpr int kConsumerRegisters = kEightBit         ? 240
                                   : kLoaders > 1    ? 208
                                   : kConsumers == 2 ? 232
                                                     : 160;
constexpr bool kScaleFirst = kConfig.scale_first || kFeatures.has_terms();

// A template, so that only the kind of consumer that runs is compiled.
template <class Shared>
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
    o_.clear();
    start_scores(acquire_keys());
    draw_pattern(items_.slot());
    finish<0>(s_);
    absorb<true>(items_.slot());
    weights_ = narrow<kElement>(s_);

    while (true) {
      // The weights belong to the block before. Their product with V runs on the tensor cores while
      // this block's softmax runs on the CUDA cores.
      ROLLED
      while (block_ > 0) {
        --block_;
        start_scores_and_output(items_.slot());
        absorb<false>(items_.slot());
        finish_output();
        weights_ = narrow<kElement>(s_);
        softmax_.rescale(o_);
      }

      RowTotal totals[2] = {softmax_.total(0, scale()), softmax_.total(1, scale())};
      auto next = items_;
      next.advance();
      if (!begin_item(next.acquire())) {
        pin(o_), pin(weights_);
        start_output(values_.acquire());
        finish_output();
        end_item(totals);
        break;
      }
      start_scores_and_output(next.slot());
      absorb<true>(next.slot());
      finish_output();
      weights_ = narrow<kElement>(s_);
      end_item(totals);
      o_.clear();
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
    queries_.acquire();
    return true;
  }

  FULMEN_INLINE const KeyTile& acquire_keys() {
    const KeyTile& k = keys_.acquire();
    if constexpr (kMapped) {
      const Block& block = shared_.blocks[keys_.stage()];
      found_ = {ptx::uniform(block.first_key), ptx::uniform(block.is_full)};
    }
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
    start_product_with_transpose<kElement>(s_, queries_.slot(), warp_row_ & -kGroupRows, k);
  }

  FULMEN_INLINE void start_output(const auto& v) { start_update<kElement>(o_, weights_, v); }

  // Returns when the scores are there.
  FULMEN_INLINE void start_scores_and_output(const Item& item) {
    const KeyTile& k = acquire_keys();
    pin(o_), pin(weights_);
    turns_.take();
    start_scores(k);
    start_output(values_.acquire());
    turns_.pass();
    draw_pattern(item);
    finish<1>(s_);
  }

  FULMEN_INLINE void finish_output() {
    finish<0>(o_);
    values_.release();
  }

  // From products to weights.
  template <bool kFirst>
  FULMEN_INLINE void absorb(const Item& item) {
    keys_.release();
    if (block_ == 0) queries_.release();
    apply_cache_scale<false>(item, s_);
    if constexpr (kScaleFirst) {
      hooks(item).scale_and_cap(s_, p_.scale);
      hooks(item).add_terms(s_, [&] { add_first_bias(shared_, item); });
    }
    if (kMapped ? found_.is_full == 0 : !full_blocks_.contains(block_)) mask(item);
    softmax_.absorb<kFirst>(s_, scale());
    if constexpr (kFeatures.dropout == DropoutSource::kDrawn) keep_only(s_, drawn_, 0.0F);
    if constexpr (kFeatures.dropout == DropoutSource::kGiven)
      keep_only(s_, hooks(item).given(), 0.0F);
  }

  FULMEN_INLINE void add_first_bias(BiasStaging<false>& /*none*/, const Item& item) {
    hooks(item).template add_bias<0>(s_);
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
    hide_outside_band(p_, item, warp_row_, first_key(item), s_);
  }

  FULMEN_INLINE void end_item(RowTotal (&totals)[2]) {
    write_output(p_, shared_, items_.slot(), warp_row_, o_, totals);
    items_.release();
  }

  const ForwardParameters& p_;
  Shared& shared_;
  Ring<QueryTile, kConfig.q_stages> queries_;
  Ring<KeyTile, kConfig.kv_stages> keys_;
  Ring<ValueTile, kConfig.kv_stages> values_;
  WorkQueue<Item>::Cursor items_;  // At the item that o_ belongs to.
  Turns<kConsumers> turns_;
  int warp_row_;

  int block_;  // That s_ belongs to.
  Span full_blocks_;
  Block found_;  // With a map, in place of what follows from the two above.
  DrawnBits<kKeyTile, false> drawn_;
  Softmax softmax_;
  Scores s_;
  Sums o_;
  Operand<kKeyTile> weights_;
};

FULMEN_INLINE void consume(const ForwardParameters& p, auto& shared, int warp) {
  if constexpr (kEightBit) {
    EightBitConsumer(p, shared, warp).run();
  } else {
    Consumer(p, shared, warp).run();
  }
}

extern "C" __global__ __launch_bounds__(kConfig.threads(), 1) void fulmen_forward(
    const __grid_constant__ ForwardParameters p) {
  auto& shared = ptx::dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    shared.q_gates.initialize(1, 4 * kConsumers);
    shared.k_gates.initialize(kLoaders, 4 * kConsumers);
    shared.v_gates.initialize(kLoaders, 4 * kConsumers);
    if (kConfig.staged_bias) shared.bias_gates.initialize(1, 4 * kConsumers);
    shared.queue.initialize((kConfig.staged_bias ? 1 : 0) + 2 * kLoaders + 4 * kConsumers);
  }
  if constexpr (kScaledCache) shared.codes.fill(p.cached.code, kConfig.threads());
  ptx::publish_barriers();

  const int warp = ptx::warp();
  if (warp < kProducerWarps) {
    ptx::shrink_registers<kProducerRegisters>();
    if (warp == 0) schedule(p, shared);
    if (Span{1, 1 + kLoaders}.contains(warp)) load_keys(p, shared);
    if (Span{1 + kLoaders, 1 + 2 * kLoaders}.contains(warp)) load_values(p, shared);
    if (warp == kProducerWarps - 1) load_bias(p, shared);
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    consume(p, shared, warp - kProducerWarps);
  }
}

}  // namespace fulmen::hopper::forward
