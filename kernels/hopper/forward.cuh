// The Hopper forward kernel, for the ForwardConfig named kConfig. docs/hopper.md has its design.
//
// The first warpgroup schedules and loads. Each of the others owns 64 queries of the current item
// and walks its key blocks from last to first. One software pipeline runs across all of a block's
// items: the first Q K^T of an item is issued beside the last P V of the item before.
#pragma once

#include "common/mask.cuh"
#include "common/softmax.cuh"
#include "hopper/forward_parameters.h"
#include "hopper/mma.cuh"

namespace fulmen::hopper::forward {

constexpr Element kElement = kConfig.element;
constexpr bool kPacked = kConfig.packed;
constexpr int kConsumers = kConfig.consumers;
constexpr int kQueryTile = kConfig.query_tile();
constexpr int kKeyTile = kConfig.key_tile;
constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32;
constexpr int kConsumerRegisters = kConsumers == 2 ? 232 : 160;

// The next item is asked for this many key blocks before the loader runs out of them.
constexpr int kLookahead = 2;

// One tile of queries of one head.
struct Item {
  Extent queries;
  Extent keys;
  Band band;
  int32_t head;
  int32_t first_query;
  int32_t first_key;  // Of block 0.
  int32_t blocks;     // At least 1.
  Span full_blocks;   // Those that need no mask.
  bool is_end;
};

using QueryTile = Tile<kQueryTile, kConfig.qk_dim>;
using KeyTile = Tile<kKeyTile, kConfig.qk_dim>;
using ValueTile = Tile<kKeyTile, kConfig.v_dim>;
using OutputTile = Tile<kQueryTile, kConfig.v_dim>;

template <bool kStaged>
struct Staging {};
template <>
struct Staging<true> {
  OutputTile o;
};

struct Shared : Staging<kConfig.staged_output> {
  QueryTile q[kConfig.q_stages];
  KeyTile k[kConfig.kv_stages];
  ValueTile v[kConfig.kv_stages];
  Gates<kConfig.q_stages> q_gates;
  Gates<kConfig.kv_stages> k_gates;
  Gates<kConfig.kv_stages> v_gates;
  WorkQueue<Item> queue;
};
static_assert(sizeof(Shared) <= kSharedBytes);

// Turns tickets into items, and loads their queries.
FULMEN_INLINE void schedule(const ForwardParameters& p, Shared& shared) {
  const Geometry& geometry = p.geometry;
  Ring queries(shared.q, shared.q_gates);
  Scheduler scheduler(shared.queue);
  scheduler.run(p.tickets, [&](uint32_t ticket) {
    const Sections::Job job = p.sections.job(ticket);
    const int slot = static_cast<int>(p.sections.ranks) - 1 - job.rank;
    const TilePlace tile =
        place_of_slot(kPacked, geometry.queries, job.unit / geometry.heads, slot, kQueryTile);
    if (tile.tokens.empty()) return;

    Item& item = scheduler.draft();
    item.head = job.unit % geometry.heads;
    item.first_query = tile.tokens.begin;
    item.queries = tile.extent;
    item.keys = extent_of(kPacked, geometry.keys, tile.sequence);
    item.band = geometry.band.resolve(item.queries.length, item.keys.length);
    const Reach reach = reach_of(kConfig.ranges, geometry, item.band, tile.extent, tile.tokens);
    // Queries that see nothing get one block past the last key, which loads as zeros.
    item.first_key = reach.any.empty() ? item.keys.length : reach.any.begin;
    item.blocks = greater(ceil_div(reach.any.size(), kKeyTile), 1);
    item.full_blocks = reach.all.empty()
                           ? Span{0, 0}
                           : Span{ceil_div(reach.all.begin - reach.any.begin, kKeyTile),
                                  (reach.all.end - reach.any.begin) / kKeyTile};

    scheduler.hand_out([&](const Item& item) {
      load_next(queries, p.q, Place<kPacked>{item.queries, item.head, item.first_query});
    });
  });
}

// K and V each have a warp, so that neither holds up the other.
template <bool kAsksForWork, class Ring>
FULMEN_INLINE void load_blocks(const ForwardParameters& p, Shared& shared, Ring ring,
                               const TensorMap& map) {
  for_each_item(shared.queue, [&](const Item& item) {
    Place<kPacked> place{item.keys, item.head / p.geometry.group, 0};
    const int blocks = ptx::uniform(item.blocks);
    ROLLED
    for (int block = blocks - 1; block >= 0; --block) {
      if (kAsksForWork && block == lesser(kLookahead, blocks - 1)) shared.queue.ask_for_next();
      place.token = item.first_key + block * kKeyTile;
      load_next(ring, map, place);
    }
  });
}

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
    start_scores(keys_.acquire());
    finish<0>(s_);
    absorb<true>(items_.slot());
    weights_ = narrow<kElement>(s_);

    while (true) {
      // weights_ belongs to the block before. Its product with V runs on the tensor cores while
      // this block's softmax runs on the CUDA cores.
      ROLLED
      while (block_ > 0) {
        --block_;
        start_scores_and_output();
        absorb<false>(items_.slot());
        finish_output();
        weights_ = narrow<kElement>(s_);
        softmax_.rescale(o_);
      }

      const RowTotal totals[2] = {softmax_.total(0, scale()), softmax_.total(1, scale())};
      auto next = items_;
      next.advance();
      if (!begin_item(next.acquire())) {
        pin(o_), pin(weights_);
        start_update<kElement>(o_, weights_, values_.acquire());
        finish_output();
        write_output(totals);
        break;
      }
      start_scores_and_output();
      absorb<true>(next.slot());
      finish_output();
      weights_ = narrow<kElement>(s_);
      write_output(totals);
      o_.clear();
    }
    wait_for_stores();
  }

 private:
  FULMEN_INLINE float scale() const { return kConfig.scale_first ? 1.0F : p_.scale; }

  FULMEN_INLINE bool begin_item(const Item& item) {
    if (ptx::uniform(item.is_end)) return false;
    block_ = ptx::uniform(item.blocks) - 1;
    full_blocks_ = {ptx::uniform(item.full_blocks.begin), ptx::uniform(item.full_blocks.end)};
    queries_.acquire();
    return true;
  }

  FULMEN_INLINE void start_scores(const KeyTile& k) {
    start_product_with_transpose<kElement>(s_, queries_.slot(), warp_row_ & -kGroupRows, k);
  }

  // Returns when the scores are there.
  FULMEN_INLINE void start_scores_and_output() {
    const KeyTile& k = keys_.acquire();
    pin(o_), pin(weights_);
    turns_.take();
    start_scores(k);
    start_update<kElement>(o_, weights_, values_.acquire());
    turns_.pass();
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
    if constexpr (kConfig.scale_first) {
      UNROLLED
      for (int i = 0; i < s_.kSize; ++i) s_.x[i] = ptx::rounded_product(s_.x[i], p_.scale);
    }
    if (!full_blocks_.contains(block_)) mask(item);
    softmax_.absorb<kFirst>(s_, scale());
  }

  FULMEN_INLINE void mask(const Item& item) {
    const int first_key = item.first_key + block_ * kKeyTile;
    UNROLLED
    for (int row = 0; row < 2; ++row) {
      const int query = item.first_query + warp_row_ + row_in_warp(row);
      const Span keys = visible_keys(kConfig.ranges, p_.geometry, item.band, item.queries, query);
      hide_outside(s_, row, {keys.begin - first_key, greater(keys.end, 0) - first_key});
    }
  }

  FULMEN_INLINE void write_output(const RowTotal (&totals)[2]) {
    const Item& item = items_.slot();
    const Place<kPacked> place{item.queries, item.head, item.first_query + warp_row_};
    o_.scale_rows({ptx::reciprocal(totals[0].sum), ptx::reciprocal(totals[1].sum)});
    auto out = narrow<kElement>(o_);
    UNROLLED
    for (int i = 0; i < out.kSize; ++i) out.x[i] = totals[i % 2].is_empty() ? 0 : out.x[i];
    store(shared_, place, out);

    // Lanes 0 and 1 of a quad each report one of its rows.
    const int row = ptx::lane() % 4;
    const int query = place.token + row_in_warp(row);
    if (row < 2 && query < place.extent.length) {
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
    UNROLLED
    for (int row = 0; row < 2; ++row) {
      const int query = place.token + row_in_warp(row);
      store_row(p_.out.at(place.extent.batch, place.extent.start + query, place.head),
                query < place.extent.length ? p_.out.dim : 0, out, row);
    }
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
  Softmax softmax_;
  Accumulator<kKeyTile> s_;
  Operand<kKeyTile> weights_;
  Accumulator<kConfig.v_dim> o_;
};

extern "C" __global__ __launch_bounds__(kConfig.threads(), 1) void fulmen_forward(
    const __grid_constant__ ForwardParameters p) {
  auto& shared = ptx::dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    shared.q_gates.initialize(1, 4 * kConsumers);
    shared.k_gates.initialize(1, 4 * kConsumers);
    shared.v_gates.initialize(1, 4 * kConsumers);
    shared.queue.initialize(2 + 4 * kConsumers);
  }
  ptx::publish_barriers();

  const int warp = ptx::warp();
  if (warp < 4) {
    ptx::shrink_registers<kProducerRegisters>();
    if (warp == 0) schedule(p, shared);
    if (warp == 1) load_blocks<true>(p, shared, Ring(shared.k, shared.k_gates), p.k);
    if (warp == 2) load_blocks<false>(p, shared, Ring(shared.v, shared.v_gates), p.v);
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    Consumer(p, shared, warp - 4).run();
  }
}

}  // namespace fulmen::hopper::forward
