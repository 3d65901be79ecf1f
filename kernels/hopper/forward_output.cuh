// What a forward consumer does with its 64 queries whatever their type: it masks their scores, and
// writes their results.
#pragma once

#include "common/hooks.cuh"
#include "hopper/forward_loader.cuh"
#include "hopper/mma.cuh"

namespace fulmen::hopper::forward {

using Scores = Accumulator<kKeyTile>;
using Sums = Accumulator<kConfig.v_dim>;

// `warp_row` is the warp's first query in the item.
FULMEN_INLINE void hide_outside_band(const ForwardParameters& p, const Item& item, int warp_row,
                                     int first_key, auto& s) {
  UNROLLED
  for (int row = 0; row < 2; ++row) {
    const int query = item.first_query + warp_row + row_in_warp(row);
    const Span keys = visible_keys(kConfig.ranges, p.geometry, item.band, item.queries, query);
    hide_outside(s, row, {keys.begin - first_key, greater(keys.end, 0) - first_key});
  }
}

FULMEN_INLINE void store(const ForwardParameters& p, Staging<true>& staging, int warp_row,
                         const Place<kPacked>& place, const Operand<kConfig.v_dim>& out) {
  wait_for_stores();
  start_store(p.out_map, place, staging.o, warp_row, out);
}

FULMEN_INLINE void store(const ForwardParameters& p, Staging<false>& /*none*/, int /*warp_row*/,
                         const Place<kPacked>& place, const Operand<kConfig.v_dim>& out) {
  store_rows<uint16_t>(p.out, place, out);
}

// `item` is a template's, since only one of a cache has the scales.
template <bool kValues>
FULMEN_INLINE void apply_cache_scale(const auto& item, auto& sums) {
  if constexpr (kScaledCache) {
    const float scale = kValues ? item.v_scale : item.k_scale;
    sums.for_each([&](int /*row*/, int /*n*/, float& x) { x = ptx::rounded_product(x, scale); });
  }
}

// Afterwards every lane is done with the item.
FULMEN_INLINE void write_output(const ForwardParameters& p, Shared& shared, const Item& item,
                                int warp_row, Sums& o, RowTotal (&totals)[2]) {
  const Place<kPacked> place{item.queries, item.head, item.first_query + warp_row,
                             item.first_column()};
  const bool is_empty[2] = {totals[0].is_empty(), totals[1].is_empty()};
  normalise<kFeatures>(o, totals, p.features, item.head);
  apply_cache_scale<true>(item, o);
  if constexpr (kFeatures.wide) {
    o.for_each([&](int row, int /*n*/, float& x) { x = is_empty[row] ? 0.0F : x; });
    store_rows<float>(p.out, place, o);
  } else {
    auto out = narrow<kElement>(o);
    UNROLLED
    for (int i = 0; i < out.kSize; ++i) out.x[i] = is_empty[i % 2] ? 0 : out.x[i];
    store(p, shared, warp_row, place, out);
  }

  // Lanes 0 and 1 of a quad each report one of its rows.
  const int row = ptx::lane() % 4;
  const int query = place.token + row_in_warp(row);
  if (row < 2 && query < place.extent.length && place.column == 0) {
    const RowTotal total = row == 0 ? totals[0] : totals[1];
    total.write(p.statistics, place.extent.batch, place.extent.start + query, place.head);
  }
  ptx::sync_warp();
}

}  // namespace fulmen::hopper::forward
