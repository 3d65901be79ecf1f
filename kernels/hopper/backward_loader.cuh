// The shared memory of the main backward kernel, and the two warps that schedule and fill it.
#pragma once

#include "hopper/backward_records.cuh"
#include "hopper/bias.cuh"

namespace fulmen::hopper::backward {

constexpr int kKeyTile = kConfig.key_tile();
constexpr bool kSharedDq = kRoles == Roles::kSharedDq;
constexpr int kDqGroups = kSharedDq ? 2 : 1;
constexpr int kDqSlots = kDqGroups * kConfig.dq_stages;

// In order, each key tile must take its turn at every tile of queries whose keys lie around it, so
// it skips only those at the ends of its walk.
constexpr bool kSkips = kFeatures.mapped && !kOrdered;

// The next item is asked for this many steps before the loader runs out of them.
constexpr int kLookahead = 2;

// After an item's last step the loader passes on this many stages unfilled. dK and dV leave through
// them, which takes no memory of their own and does not delay the next K and V.
constexpr int kBlankStages = kKeyTile / kQueryTile;

// The order of an item's steps, chosen so that blocks want the same queries at about the same time:
// down the tiles once for each head of the group, or once in all with every head at each tile.
enum class Walk : int32_t { kEachHeadDown, kDown, kUp };

template <bool kDrawn>
struct ItemPattern {};
template <>
struct ItemPattern<true> {
  Pattern pattern;  // Of the sequence's head 0. The records' count keeps every head's below 2^32.
};

// One tile of keys of one KV head. A step is one tile of queries of one head of its group.
struct alignas(16) Item : ItemPattern<kFeatures.dropout == DropoutSource::kDrawn> {
  Extent queries;
  Extent keys;
  int32_t kv_head;
  int32_t first_key;
  Span tiles;            // Of queries.
  int32_t steps;         // May be 0.
  int32_t first_record;  // Of the sequence's tile 0, in the group's first head.
  Walk walk;
  bool is_end;
  int32_t sequence;

  FULMEN_INLINE Head place(int head) const { return {sequence, head, queries, keys}; }

  // The cells of queries before tile `end`, and what one head of the group sees of them.
  FULMEN_INLINE Span cells_before(int end) const {
    return {tiles.begin * kStepCells, lesser(end * kStepCells, ceil_div(queries.length, kCell))};
  }
  FULMEN_INLINE auto cells(const BackwardParameters& p, int member) const {
    const Span tile{first_key, lesser(first_key + kKeyTile, keys.length)};
    return Cells<kKeyTile / kCell>(p.features.map.any_by_key, kPacked,
                                   place(kv_head * p.geometry.group + member), keys, tile);
  }
};

class Step {
 public:
  // The whole warp calls this and advance().
  FULMEN_INLINE Step(const BackwardParameters& p, const Item& item)
      : tile_(item.walk == Walk::kUp ? item.tiles.begin : item.tiles.end - 1) {
    if constexpr (kSkips) seek(p, item, item.tiles.end);
  }

  FULMEN_INLINE void advance(const BackwardParameters& p, const Item& item) {
    if constexpr (kSkips) {
      seek(p, item, tile_);
    } else if (item.walk == Walk::kEachHeadDown) {
      if (--tile_ >= item.tiles.begin) return;
      tile_ = item.tiles.end - 1;
      ++member_;
    } else if (++member_ == p.geometry.group) {
      member_ = 0;
      tile_ += item.walk == Walk::kUp ? 1 : -1;
    }
  }
  FULMEN_INLINE int record(const BackwardParameters& p, const Item& item) const {
    return item.first_record + member_ * p.query_slots + tile_;
  }
  FULMEN_INLINE Place<kPacked> place(const BackwardParameters& p, const Item& item) const {
    return {item.queries, item.kv_head * p.geometry.group + member_, tile_ * kQueryTile};
  }

 private:
  FULMEN_INLINE void seek(const BackwardParameters& p, const Item& item, int end) {
    ROLLED
    for (; member_ < p.geometry.group; ++member_, end = item.tiles.end) {
      const int cell = item.cells(p, member_).last_in(item.cells_before(end));
      tile_ = cell / kStepCells;
      if (cell >= 0) return;
    }
  }

  int tile_;
  int member_ = 0;
};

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

// P on its way from a thread of the dV warpgroup to its twin in the dK warpgroup.
struct SentWeights {
  uint4 x[kRoles == Roles::kSplit ? kQueryTile / 16 : 1]
         [kRoles == Roles::kSplit ? kGroupThreads : 1];
};

struct Shared {
  KeyTile k[kConfig.kv_stages];
  ValueTile v[kConfig.kv_stages];
  QueryStage queries[kConfig.q_stages];
  ScoreTile ds[kConfig.ds_stages];
  WarpPiece dq[kDqSlots][4];
  SentWeights weights[1];
  RecordFront records[kConfig.q_stages];
  Gates<kConfig.kv_stages> k_gates;
  Gates<kConfig.kv_stages> v_gates;
  Gates<kConfig.q_stages> query_gates;
  Gates<kConfig.ds_stages> ds_gates;
  Gates<1> weight_gates;
  ptx::Barrier dq_staged[2][kDqSlots];  // For each courier.
  ptx::Barrier dq_sent[kDqSlots];
  WorkQueue<Item> queue;
};
static_assert(sizeof(Shared) <= kSharedBytes);

// The whole warp calls it.
FULMEN_INLINE bool is_sorted(const Packing& packing) {
  bool decreases = false;
  ROLLED
  for (int n = ptx::lane(); n < packing.sequences; n += 32) {
    decreases |= packing.start(n + 1) < packing.start(n);
  }
  return !ptx::any(decreases);
}

FULMEN_INLINE int count_steps(const BackwardParameters& p, const Item& item) {
  if constexpr (!kSkips) return item.tiles.size() * p.geometry.group;
  int steps = 0;
  ROLLED
  for (int member = 0; member < p.geometry.group; ++member) {
    steps += item.cells(p, member).count_in<kStepCells>(item.cells_before(item.tiles.end));
  }
  return steps;
}

// A template, since only some kernels have the member.
FULMEN_INLINE void choose_pattern(const BackwardParameters& p, auto& item) {
  if constexpr (kFeatures.dropout == DropoutSource::kDrawn) {
    item.pattern = p.features.dropout.pattern(item.place(0), p.geometry.heads);
  }
}

// Turns tickets into items, and loads their keys and values.
//
// Under a causal mask a ticket can stand for two key tiles whose steps add up to the same for every
// ticket: a long one that walks down to its diagonal, then a short one that walks up from its own.
// All blocks of a head then read the same queries at the same time, which keeps them in L2.
FULMEN_INLINE void schedule(const BackwardParameters& p, Shared& shared) {
  const Geometry& geometry = p.geometry;
  Ring keys(shared.k, shared.k_gates);
  Ring values(shared.v, shared.v_gates);
  Scheduler scheduler(shared.queue);

  // With offsets that decrease, a key tile could wait for one that no ticket stands for.
  const bool is_stuck =
      kOrdered && kPacked && !(is_sorted(geometry.queries) && is_sorted(geometry.keys));

  const auto hand_out = [&](int unit, int slot, Walk walk) {
    const TilePlace tile =
        place_of_slot(kPacked, geometry.keys, unit / geometry.kv_heads, slot, kKeyTile);
    if (tile.tokens.empty() || is_stuck) return;
    Item& item = scheduler.draft();
    item.keys = tile.extent;
    item.kv_head = unit % geometry.kv_heads;
    item.first_key = tile.tokens.begin;
    item.queries = extent_of(kPacked, geometry.queries, tile.sequence);
    item.first_record =
        record_index(p, item.queries.batch, item.kv_head * geometry.group,
                     kPacked ? first_slot(item.queries.start, tile.sequence, kQueryTile) : 0);
    const Band band = geometry.band.resolve(item.queries.length, item.keys.length);
    item.tiles = tiles_that_see < kQueryTile,
    kFeatures.mapped && kOrdered > (kConfig.ranges, p, band, item.first_record, tile.tokens);
    if constexpr (kFeatures.has_hooks()) item.sequence = tile.sequence;
    choose_pattern(p, item);
    item.steps = count_steps(p, item);
    // In order, a short item that went head by head would be held to the pace of a long one.
    item.walk = kOrdered && band.low <= 1 - band.queries ? Walk::kDown : walk;

    scheduler.hand_out([&](const Item& item) {
      const Place<kPacked> place{item.keys, item.kv_head, item.first_key};
      load_next(values, p.v, place);
      load_next(keys, p.k, place);
    });
  };

  scheduler.run<kOrdered>(p.tickets, [&](uint32_t ticket) {
    const int slots = static_cast<int>(p.sections.ranks);
    const uint32_t pairs = ceil_div(p.sections.ranks, 2U);
    const bool paired = !kPacked && !kOrdered && ticket < p.paired_tickets;
    Sections::Job job{static_cast<int32_t>(ticket / pairs), static_cast<int32_t>(ticket % pairs)};
    if (!paired) {
      job = p.sections.job(ticket - p.paired_tickets);
      job.unit += static_cast<int32_t>(p.paired_tickets / pairs);
    }
    job.unit = unit_in_turn(kConfig.staged_bias, p.features.terms.biases[0],
                            geometry.keys.sequences, geometry.kv_heads, job.unit);
    ROLLED
    for (Walk walk = paired ? Walk::kDown : Walk::kEachHeadDown;; walk = Walk::kUp) {
      hand_out(job.unit, job.rank, walk);
      if (!paired || 2 * job.rank + 1 >= slots) break;
      job.rank = slots - 1 - job.rank;
    }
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

FULMEN_INLINE void load_queries(const BackwardParameters& p, Shared& shared) {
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
        ptx::arrive_expecting(queries.full(), sizeof(QueryStage) + sizeof(RecordFront));
        const Place<kPacked> place = step.place(p, item);
        start_load(stage.q, p.q, place, queries.full());
        start_load(stage.dout, p.dout_map, place, queries.full());
        load_bias(stage, p, item, place, queries.full());
        const int record = step.record(p, item);
        ptx::load_bytes(&shared.records[queries.stage()], &record_at(p, record),
                        sizeof(RecordFront), queries.full());
        // The first key tile is the first to add to these sums, and would wait for them to arrive.
        if (!kOrdered && item.first_key == 0)
          ptx::prefetch_bytes(&dq_sums_at(p, record), sizeof(DqSums));
      }
      queries.advance();
    }
    ROLLED
    for (int blank = 0; blank < kBlankStages; ++blank) {
      queries.claim();
      queries.publish();
    }
  });
}

}  // namespace fulmen::hopper::backward
