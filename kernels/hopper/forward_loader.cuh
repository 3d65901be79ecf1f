// The shared memory of the forward kernel, and the warps that schedule and fill it.
#pragma once

#include "common/cells.cuh"
#include "common/long_sequences.cuh"
#include "common/mask.cuh"
#include "common/softmax.cuh"
#include "hopper/bias.cuh"
#include "hopper/cache_loader.cuh"
#include "hopper/forward_values.cuh"

namespace fulmen::hopper::forward {

constexpr Element kElement = kConfig.element;
constexpr Features kFeatures = kConfig.features;
constexpr bool kMapped = kFeatures.mapped;
constexpr bool kEightBit = kConfig.eight_bit;
constexpr bool kPacked = kConfig.packed;
constexpr bool kCached = kConfig.cache != CacheKind::kNone;
constexpr bool kScaledCache = kConfig.cache == CacheKind::kEightBit;
constexpr int kConsumers = kConfig.consumers;
constexpr int kLoaders = kConfig.loaders;
static_assert(kLoaders == 1 || (kLoaders == 3 && kScaledCache && !kMapped));
constexpr int kQueryTile = kConfig.query_tile();
constexpr int kKeyTile = kConfig.key_tile;

constexpr int kBlockCells = kKeyTile / kCell;
static_assert(!kMapped || kKeyTile % kCell == 0);

// The next item is asked for this many key blocks before the loader runs out of them.
constexpr int kLookahead = 2;

template <bool kPresent>
struct CachedHead {};
template <>
struct CachedHead<true> {
  CachedKeys cached_keys;
  float k_scale;
  float v_scale;
};

// One tile of queries of one head.
struct alignas(16) Item : CachedHead<kCached> {
  Extent queries;
  Extent keys;
  Band band;
  int32_t head;
  int32_t first_query;
  int32_t first_key;  // Of block 0.
  int32_t blocks;     // At least 1.
  Span full_blocks;   // Those that need no mask.
  bool is_end;
  Leg leg;  // Only with 8-bit inputs, like `relay`.
  uint16_t relay;
  int32_t sequence;
  int32_t slice;
  Span cells;  // Of keys. With a map, block 0 starts at key 0, and `blocks` counts those visited.

  FULMEN_INLINE int first_column() const { return kConfig.sliced ? slice * kConfig.v_dim : 0; }
  FULMEN_INLINE Head place() const { return {sequence, head, queries, keys}; }
  FULMEN_INLINE auto cells_in(const CellPlane& plane) const {
    const Span rows{first_query, lesser(first_query + kQueryTile, queries.length)};
    return Cells<kQueryTile / kCell>(plane, kPacked, place(), queries, rows);
  }
};

// What the loader of K tells the consumers of a block that it has found in the map.
struct Block {
  int32_t first_key;
  int32_t is_full;
};

constexpr int kStoredDepth = kEightBit ? kConfig.qk_dim / 2 : kConfig.qk_dim;
static_assert(!kEightBit || (kKeyTile == kTransposedKeys && !kFeatures.has_hooks()));

using QueryTile = Tile<kQueryTile, kStoredDepth>;
using KeyTile = Tile<kKeyTile, kStoredDepth>;
using ValueTile =
    Tile<kEightBit ? kConfig.v_dim : kKeyTile, kEightBit ? kKeyTile / 2 : kConfig.v_dim>;
using OutputTile = Tile<kQueryTile, kConfig.v_dim>;
using BiasTile = Tile<kQueryTile, round_up(kKeyTile, kSlabColumns)>;

template <bool kStaged>
struct Staging {};
template <>
struct Staging<true> {
  OutputTile o;
};

template <bool kStaged>
struct BiasStaging {};
template <>
struct BiasStaging<true> {
  BiasTile bias[kConfig.kv_stages];
};

struct Shared : Staging<kConfig.staged_output>, BiasStaging<kConfig.staged_bias> {
  QueryTile q[kConfig.q_stages];
  KeyTile k[kConfig.kv_stages];
  ValueTile v[kConfig.kv_stages];
  Gates<kConfig.q_stages> q_gates;
  Gates<kConfig.kv_stages> k_gates;
  Gates<kConfig.kv_stages> v_gates;
  WorkQueue<Item> queue;
  Gates<kConfig.kv_stages> bias_gates;
  Block blocks[kConfig.kv_stages];
  float k_scales[kConfig.kv_stages];
  float v_scales[kConfig.kv_stages];
  CodeTable<kElement> codes;
};
static_assert(sizeof(Shared) <= kSharedBytes);

// Queries that see nothing get one block past the last key, which loads as zeros.
FULMEN_INLINE void choose_blocks(const ForwardParameters& p, Item& item, Reach reach) {
  constexpr int kAlignment = kEightBit || kCached ? kKeyTile : kFeatures.has_hooks() ? 32 : 1;
  [[maybe_unused]] const bool is_blind = reach.any.empty();
  if constexpr (kMapped) {
    const Span cells = cells_of(reach.any);
    item.cells = cells;
    item.blocks = greater(item.cells_in(p.features.map.any).count_in<kBlockCells>(cells), 1);
    reach.any.begin = 0;
  } else {
    reach.any.begin =
        kCached ? reach.any.begin / kAlignment * kAlignment : reach.any.begin & -kAlignment;
    item.first_key = is_blind ? round_up(item.keys.length, kAlignment) : reach.any.begin;
    item.blocks = kAlignment > 1 && is_blind ? 1 : greater(ceil_div(reach.any.size(), kKeyTile), 1);
  }
  item.full_blocks = reach.all.empty() ? Span{0, 0}
                                       : Span{ceil_div(reach.all.begin - reach.any.begin, kKeyTile),
                                              (reach.all.end - reach.any.begin) / kKeyTile};
}

// Keys are walked from last to first. A relay's item has at least two blocks.
FULMEN_INLINE void choose_leg(const Relays& relays, uint32_t number, bool is_last, Item& item) {
  item.leg = is_last ? Leg::kLast : number < relays.count ? Leg::kFirst : Leg::kWhole;
  if (number >= relays.count) return;
  item.relay = static_cast<uint16_t>(number);
  const int blocks = item.blocks;
  const int left = blocks - 1 - static_cast<int>(int64_t{blocks - 1} * number / relays.count);
  const int skipped = is_last ? 0 : left;
  const int first_key = item.first_key + skipped * kKeyTile;
  const Span full{item.full_blocks.begin - skipped, item.full_blocks.end - skipped};
  ptx::sync_warp();
  item.blocks = is_last ? left : blocks - left;
  item.first_key = first_key;
  item.full_blocks = full;
}

FULMEN_INLINE Extent find_keys(const ForwardParameters& p, int32_t sequence, int32_t /*head*/,
                               CachedHead<false>& /*none*/) {
  return extent_of(kPacked, p.geometry.keys, sequence);
}

FULMEN_INLINE Extent find_keys(const ForwardParameters& p, int32_t sequence, int32_t head,
                               CachedHead<true>& found) {
  const CachedKeys keys = p.cached.cache.keys_of(sequence);
  found.cached_keys = keys;
  if constexpr (kScaledCache) {
    found.k_scale = p.cached.rows.k_scales.at(sequence, head / p.geometry.group);
    found.v_scale = p.cached.rows.v_scales.at(sequence, head / p.geometry.group);
  }
  return extent_of(keys, sequence);
}

// Turns tickets into items, and loads their queries. place_of(batch, slot) gives a tile of those.
FULMEN_INLINE void schedule(const ForwardParameters& p, Shared& shared, const Tickets& tickets,
                            const Sections& sections, const auto& place_of) {
  const Geometry& geometry = p.geometry;
  Ring queries(shared.q, shared.q_gates);
  Scheduler<Item> scheduler(shared.queue);
  scheduler.run<kEightBit>(tickets, [&](uint32_t drawn) {
    const uint32_t items = tickets.count - p.relays.count;
    const bool is_last_leg = kEightBit && drawn >= items;
    const uint32_t ticket = is_last_leg ? drawn - items : drawn;
    const uint32_t slices = kConfig.sliced ? p.slices : 1;
    Sections::Job job = sections.job(ticket / slices);
    job.unit = unit_in_turn(kConfig.staged_bias, p.features.terms.biases[0],
                            geometry.queries.sequences, geometry.heads, job.unit);
    const int slot = static_cast<int>(sections.ranks) - 1 - job.rank;
    const TilePlace tile = place_of(job.unit / geometry.heads, slot);
    if (tile.tokens.empty()) return;

    Item& item = scheduler.draft();
    item.head = job.unit % geometry.heads;
    item.first_query = tile.tokens.begin;
    item.queries = tile.extent;
    item.keys = find_keys(p, tile.sequence, job.unit % geometry.heads, item);
    item.band = geometry.band.resolve(item.queries.length, item.keys.length);
    item.sequence = tile.sequence;
    item.slice = static_cast<int>(ticket % slices);
    choose_blocks(p, item, reach_of(kConfig.ranges, geometry, item.band, tile.extent, tile.tokens));
    if constexpr (kEightBit) {
      ptx::sync_warp();
      choose_leg(p.relays, ticket, is_last_leg, item);
    }

    scheduler.hand_out([&](const Item& item) {
      load_next(queries, p.q, Place<kPacked>{item.queries, item.head, item.first_query});
    });
  });
}

FULMEN_INLINE void schedule(const ForwardParameters& p, Shared& shared) {
  if constexpr (kCached && kPacked) {
    const LongSequences<kQueryTile> sequences(p.geometry.queries, p.cached.short_queries);
    Sections sections = p.sections;
    sections.ranks = sequences.slots(p.sections.ranks);
    const Tickets tickets{p.tickets.counter, p.tickets.count / p.sections.ranks * sections.ranks};
    schedule(p, shared, tickets, sections,
             [&](int /*batch*/, int slot) { return sequences.place_of(slot); });
  } else {
    schedule(p, shared, p.tickets, p.sections, [&](int batch, int slot) {
      return place_of_slot(kPacked, p.geometry.queries, batch, slot, kQueryTile);
    });
  }
}

// Of the warps that share a tile. Warp 0 schedules.
FULMEN_INLINE int loader_index() { return kLoaders == 1 ? 0 : (ptx::warp() - 1) % kLoaders; }

// Calls load(item, first_key) for each block of each item. K, V and the bias each have a warp, so
// that none holds up another.
template <bool kAsksForWork>
FULMEN_INLINE void for_each_block(const ForwardParameters& p, Shared& shared, const auto& load) {
  for_each_item(shared.queue, [&](const Item& item) {
    const int blocks = ptx::uniform(item.blocks);
    Span cells = item.cells;
    ROLLED
    for (int block = blocks - 1; block >= 0; --block) {
      if (kAsksForWork && block == lesser(kLookahead, blocks - 1) && loader_index() == 0)
        shared.queue.ask_for_next();
      if constexpr (kMapped) {
        const int cell = item.cells_in(p.features.map.any).last_in(cells);
        cells.end =
            cell < 0 ? ceil_div(item.keys.length, kKeyTile) * kBlockCells : cell & -kBlockCells;
        load(item, cells.end * kCell);
      } else {
        load(item, item.first_key + block * kKeyTile);
      }
    }
  });
}

FULMEN_INLINE Place<kPacked> place_of_keys(const ForwardParameters& p, const Item& item, int key) {
  return {item.keys, item.head / p.geometry.group, key};
}

template <bool kValues>
FULMEN_INLINE void load_block(const ForwardParameters& p, Shared& /*shared*/, auto& ring,
                              const Place<kPacked>& place, const CachedHead<false>& /*none*/) {
  load_next(ring, kValues ? p.v : p.k, place);
}

template <bool kValues, int kColumns, int kStages>
FULMEN_INLINE void load_block(const ForwardParameters& p, Shared& shared,
                              Ring<Tile<kKeyTile, kColumns>, kStages>& ring,
                              const Place<kPacked>& place, const CachedHead<true>& head) {
  const CacheLoader<kElement, kValues, kKeyTile, kColumns, kStages, kLoaders> loader(
      ring, p.cached, {head.cached_keys, place.head, place.token, place.column}, loader_index());
  if (kScaledCache && p.cached.has_codes) {
    loader.gather_codes(shared.codes);
  } else if (!kScaledCache && ptx::any(loader.suits_tma(p.box_rows))) {
    loader.load_boxes(kValues ? p.v : p.k, p.box_rows);
  } else {
    loader.gather();
  }
}

FULMEN_INLINE void load_keys(const ForwardParameters& p, Shared& shared) {
  Ring ring(shared.k, shared.k_gates);
  for_each_block<true>(p, shared, [&](const Item& item, int key) {
    if constexpr (kMapped) {
      const bool is_full = item.full_blocks.contains(key / kKeyTile) &&
                           item.cells_in(p.features.map.all).is_full<kBlockCells>(key / kCell);
      ring.claim();
      if (ptx::elect()) shared.blocks[ring.stage()] = {key, is_full};
    }
    const Place<kPacked> place = place_of_keys(p, item, key);
    if constexpr (kEightBit) {
      const float scale = p.k_scales.at(item.sequence, place.head, key);
      ring.claim();
      if (ptx::elect()) shared.k_scales[ring.stage()] = scale;
    }
    load_block<false>(p, shared, ring, place, item);
  });
}

FULMEN_INLINE void load_values(const ForwardParameters& p, Shared& shared) {
  Ring ring(shared.v, shared.v_gates);
  for_each_block<false>(p, shared, [&](const Item& item, int key) {
    Place<kPacked> place = place_of_keys(p, item, key);
    place.column = item.first_column();
    if constexpr (!kEightBit) return load_block<true>(p, shared, ring, place, item);

    // A block past the last key has no tile, and any other serves it.
    const int first = kPacked ? first_slot(item.keys.start, item.sequence, kKeyTile) : 0;
    const int slot = lesser(first + key / kKeyTile, p.key_slots - 1);
    const float scale = p.v_scales.at(item.sequence, place.head, key) * (1 / kEightBitBoost);
    ValueTile& tile = ring.claim();
    if (ptx::elect()) {
      shared.v_scales[ring.stage()] = scale;
      ptx::arrive_expecting(ring.full(), sizeof(ValueTile));
      ptx::load_bytes(&tile, &transposed_values(p, item.keys.batch, place.head, slot, item.slice),
                      sizeof(ValueTile), ring.full());
    }
    ring.advance();
  });
}

// A template, since only some kernels have the member.
FULMEN_INLINE void load_bias(const ForwardParameters& p, auto& shared) {
  if constexpr (kConfig.staged_bias) {
    Ring ring(shared.bias, shared.bias_gates);
    for_each_block<false>(p, shared, [&](const Item& item, int key) {
      BiasTile& tile = ring.claim();
      if (ptx::elect()) {
        ptx::arrive_expecting(ring.full(), sizeof(BiasTile));
        start_bias_load(tile, p.bias, p.features.terms.biases[0], item.place(), item.first_query,
                        key, ring.full());
      }
      ring.advance();
    });
  }
}

}  // namespace fulmen::hopper::forward
