// Two spare warps of the main backward kernel round finished sums to dQ while the products go on,
// which leaves the last kernel only the latest few.
//
// The first record of each sequence and KV head counts the key tiles whose sums have landed. The
// warps never wait for that count, and skip what the last kernel can do as well.
#pragma once

#include "hopper/backward_loader.cuh"

namespace fulmen::hopper::backward {

// Where the consumers add to dQ themselves, they have no time to wait for their sums to land.
constexpr bool kFinishesEarly = !kOrdered && !kSharedDq;

// A tile is rounded in parts, one round trip to memory each. A part takes about as long as the
// products of this many keys with one piece.
constexpr int kParts = 8 * kPieces;
constexpr int kKeysPerPart = 200;

// Each of the four warps that add to dQ calls it after each item.
FULMEN_INLINE void report_sums(const BackwardParameters& p, const Item& item) {
  if (ptx::elect())
    ptx::raise_count_after_stores(record_at(p, item.first_record).front.header.shares);
}

// Rounds some parts of the tile that is `number` in the order of the tickets. Returns false if it
// is too early.
FULMEN_INLINE bool try_to_round(const BackwardParameters& p, uint32_t number, Span parts) {
  const Geometry& geometry = p.geometry;
  const uint32_t place = number / geometry.group;
  const int slot = static_cast<int>(place % p.query_slots);
  const int unit =
      unit_in_turn(kConfig.staged_bias, p.features.terms.biases[0], geometry.keys.sequences,
                   geometry.kv_heads, static_cast<int>(place / p.query_slots));
  const int batch = unit / geometry.kv_heads;
  const int first_head = unit % geometry.kv_heads * geometry.group;
  const int head = first_head + static_cast<int>(number % geometry.group);
  const BlockTile tile{place_of_slot(kPacked, geometry.queries, batch, slot, kQueryTile), head,
                       record_index(p, batch, head, slot)};
  if (tile.place.tokens.empty()) return true;

  const int first = record_index(p, batch, first_head, slot - tile.place.tokens.begin / kQueryTile);
  const int keys = extent_of(kPacked, geometry.keys, tile.place.sequence).length;
  const int landed = ptx::read_count(record_at(p, first).front.header.shares);
  if (ptx::any(landed < 4 * ceil_div(keys, kKeyTile))) return false;
  ROLLED
  for (int part = parts.begin; part < parts.end; ++part) {
    write_dq<false, 1>(p, tile, part % 8 * 32 + ptx::lane(), part / 8);
  }
  if (parts.end == kParts && ptx::lane() == 0)
    record_at(p, tile.index).front.header.shares = kRounded;
  return true;
}

// A warp takes on no more during an item than ends with it, so that it never holds the block up.
FULMEN_INLINE void finish_early(const BackwardParameters& p, Shared& shared, int warp) {
  uint32_t next = 2 * blockIdx.x + warp;
  int part = 0;
  for_each_item(shared.queue, [&](const Item& item) {
    int left = lesser(ptx::uniform(item.steps), 1 << 16) * (kKeyTile * kPieces) / kKeysPerPart;
    ROLLED
    while (left > 0 && next < p.record_count) {
      const Span parts{part, lesser(part + left, kParts)};
      if (!try_to_round(p, next, parts)) break;
      left -= parts.size();
      part = parts.end % kParts;
      if (part == 0) next += 2 * gridDim.x;
    }
  });
}

}  // namespace fulmen::hopper::backward
