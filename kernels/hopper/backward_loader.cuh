// The shared memory of the main backward kernel, and the two warps that schedule and fill it.
#pragma once

#include "hopper/backward_line.cuh"

namespace fulmen::hopper::backward {

constexpr bool kSharedDq = kRoles == Roles::kSharedDq;
constexpr int kDqGroups = kSharedDq ? 2 : 1;
constexpr int kDqSlots = kDqGroups * kConfig.dq_stages;

// The next item is asked for this many steps before the loader runs out of them.
constexpr int kLookahead = 2;

// After an item's last step the loader passes on this many stages unfilled. dK and dV leave through
// them, which takes no memory of their own and does not delay the next K and V.
constexpr int kBlankStages = kKeyTile / kQueryTile;

using KeyTile = Tile<kKeyTile, kConfig.qk_dim>;
using ValueTile = Tile<kKeyTile, kConfig.v_dim>;
using ScoreTile = Tile<kKeyTile, kQueryTile>;  // dS, transposed.

template <bool kStaged>
struct BiasStaging {};
template <>
struct BiasStaging<true> {
  Tile<kQueryTile, kKeyTile> bias;
};

struct QueryStage : BiasStaging<kConfig.staged_bias> {
  Tile<kQueryTile, kConfig.qk_dim> q;
  Tile<kQueryTile, kConfig.v_dim> dout;
};

// With split roles, the block's own tile first carries P from the dV warpgroup to the other.
struct ScoreStage {
  ScoreTile tiles[kConfig.blocks];

  FULMEN_INLINE ScoreTile& own() { return tiles[0]; }
  FULMEN_INLINE ScoreTile& from_twin() { return tiles[kConfig.blocks - 1]; }
};

// A twin computes these columns of dQ, from the keys of both.
constexpr int kTwinColumns = 2 * kSlabColumns;
FULMEN_INLINE int first_twin_column() { return static_cast<int>(twin_rank()) * kTwinColumns; }

struct Shared {
  KeyTile k[kConfig.k_stages];
  ValueTile v[kConfig.v_stages];
  QueryStage queries[kConfig.q_stages];
  ScoreStage ds[kConfig.ds_stages];
  union {
    WarpPiece dq[kDqSlots][4];
    Tile<kGroupRows, kTwinColumns> twin_k;  // Twins add to dQ straight from registers.
  };
  RecordFront records[kConfig.q_stages];
  uint32_t full_cells[kConfig.q_stages];  // With a map: a bit for each 64 keys.
  Share shares[kShareStages];
  Gates<kConfig.k_stages> k_gates;
  Gates<kConfig.v_stages> v_gates;
  Gates<kShareStages> share_gates;
  Gates<kConfig.q_stages> query_gates;
  Gates<kConfig.ds_stages> ds_gates;
  Gates<kConfig.ds_stages> weight_gates;
  ptx::Barrier dq_open[kDqSlots];
  ptx::Barrier dq_staged[2][kDqSlots];  // For each courier, like the next.
  ptx::Barrier dq_baton[2];
  WorkQueue<Item> queue;
  TicketPost post;
};
static_assert(sizeof(Shared) <= kSharedBytes);

FULMEN_INLINE void load_next_k(Ring<KeyTile, kConfig.k_stages>& keys, const BackwardParameters& p,
                               Shared& shared, const Place<kPacked>& place) {
  if constexpr (!kTwins) return load_next(keys, p.k, place);
  KeyTile& own = keys.claim();
  if (ptx::elect()) {
    const Place<kPacked> other{place.extent, place.head, place.token ^ kKeyTile,
                               first_twin_column()};
    ptx::arrive_expecting(keys.full(), sizeof(own) + sizeof(shared.twin_k));
    start_load(own, p.k, place, keys.full());
    start_load(shared.twin_k, p.k, other.in(p), keys.full());
  }
  keys.advance();
}

FULMEN_INLINE void load_keys(const BackwardParameters& p, Shared& shared) {
  Ring keys(shared.k, shared.k_gates);
  Ring values(shared.v, shared.v_gates);
  schedule(p, shared.queue, shared.post, [&](const Item& item) {
    const auto place = Place<kPacked>{item.keys, item.kv_head, item.first_key}.in(p);
    if (kConfig.k_stages > 1) load_next_k(keys, p, shared, place);
    load_next(values, p.v, place);
    if (kConfig.k_stages == 1) load_next_k(keys, p, shared, place);
  });
}

// A template, since only some kernels have the member.
FULMEN_INLINE void load_bias(auto& stage, const BackwardParameters& p, const Item& item,
                             const Place<kPacked>& place, ptx::Barrier& barrier) {
  if constexpr (kConfig.staged_bias) {
    start_bias_load(stage.bias, p.bias, p.features.terms.biases[0], item.place(place.head),
                    place.token, item.first_key, barrier);
  }
}

// Twins load one tile each, for both.
FULMEN_INLINE void load_q_and_dout(QueryStage& stage, const BackwardParameters& p,
                                   const Place<kPacked>& place, ptx::Barrier& barrier) {
  if constexpr (!kTwins) {
    start_load(stage.q, p.q, place, barrier);
    start_load(stage.dout, p.dout_map, place, barrier);
  } else if (twin_rank() == 0) {
    start_load_twice(stage.q, p.q, place, barrier);
  } else {
    start_load_twice(stage.dout, p.dout_map, place, barrier);
  }
}

FULMEN_INLINE void load_queries(const BackwardParameters& p, Shared& shared) {
  // With offsets that decrease, a key tile could wait for one that no ticket stands for.
  const bool by_key = kInKeyOrder && (!kPacked || ptx::any(*p.is_sorted != 0));
  Ring shares(shared.shares, shared.share_gates);
  Ring queries(shared.queries, shared.query_gates);
  for_each_item(shared.queue, [&](const Item& item) {
    const int steps = ptx::uniform(item.steps);
    if (steps <= kLookahead) shared.queue.ask_for_next();
    Step step(p, item);
    ROLLED
    for (int left = steps - 1; left >= 0; --left, step.advance(p, item)) {
      if (left == kLookahead) shared.queue.ask_for_next();
      QueryStage& stage = queries.claim();
      if (ptx::elect()) {
        if (kFeatures.mapped) shared.full_cells[queries.stage()] = step.full_cells();
        ptx::arrive_expecting(queries.full(), sizeof(QueryStage) + sizeof(RecordFront));
        const Place<kPacked> place = step.place(item).in(p);
        load_q_and_dout(stage, p, place, queries.full());
        load_bias(stage, p, item, place, queries.full());
        const int record = step.record(p, item);
        ptx::load_bytes(&shared.records[queries.stage()], &record_at(p, record),
                        sizeof(RecordFront), queries.full());
        // The first key tile is the first to add to these sums, and would wait for them to arrive.
        if (!kInLine && item.first_key == 0)
          ptx::prefetch_bytes(&dq_sums_at(p, record), sizeof(DqSums));
      }
      queries.advance();
      take_place(shares.claim(), p, item, step, by_key);
      shares.publish();
    }
    ROLLED
    for (int blank = 0; blank < kBlankStages; ++blank) {
      queries.claim();
      queries.publish();
    }
  });
}

}  // namespace fulmen::hopper::backward
