// What a forward consumer does with its 64 queries whatever their type: it masks their scores, and
// writes their results.
#pragma once

#include "common/hooks.cuh"
#include "common/mask.cuh"
#include "hopper/forward_shared.cuh"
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

// `item` is a template's, since only one of a cache has the scales.
template <bool kValues>
FULMEN_INLINE void apply_cache_scale(const auto& item, auto& sums) {
  if constexpr (kScaledCache) {
    const float scale = kValues ? item.v_scale : item.k_scale;
    sums.for_each([&](int /*row*/, int /*n*/, float& x) { x = ptx::rounded_product(x, scale); });
  }
}

FULMEN_INLINE Place<kPacked> place_of_output(const Item& item, int warp_row) {
  return {item.out_or(item.queries), item.head, item.first_query + warp_row, item.first_column()};
}

// Three lanes of a quad each write one of the three.
FULMEN_INLINE void write_statistics(const Item& item, int warp_row, const RowTotal (&totals)[2]) {
  const int kind = ptx::lane() % 4;
  const Column to = item.statistics[lesser(kind, 2)];
  const int rows = kind < 3 && to.first && item.first_column() == 0 ? item.rows : 0;
  UNROLLED
  for (int row = 0; row < 2; ++row) {
    float values[3] = {totals[row].lse(), totals[row].max, totals[row].true_sum()};
    ptx::pin(values[0]), ptx::pin(values[2]);  // Or they would be computed behind branches.
    const int query = warp_row + row_in_warp(row);
    ptx::store_if(query < rows, to.first + query * to.stride,
                  kind == 0   ? values[0]
                  : kind == 1 ? values[1]
                              : values[2]);
  }
}

FULMEN_INLINE void put_rows(const ForwardParameters& p, Staging<true>& staging, const Item& item,
                            int warp_row, const Sums& o) {
  start_store(p.out_map, place_of_output(item, warp_row).in(p), staging.o, warp_row,
              narrow<kElement>(o));
}

FULMEN_INLINE void put_rows(const ForwardParameters& p, Staging<false>& /*none*/, const Item& item,
                            int warp_row, const Sums& o) {
  if constexpr (kFeatures.wide) {
    store_rows<float>(p.out, place_of_output(item, warp_row), o);
  } else {
    store_rows<uint16_t>(p.out, place_of_output(item, warp_row), narrow<kElement>(o));
  }
}

// What a thread's two rows of O are still to be multiplied by.
struct Normalisers {
  float factors[2];
  bool is_empty[2];
};

// The part of an item's end that needs no O: it writes the statistics.
FULMEN_INLINE Normalisers close_rows(const ForwardParameters& p, const Item& item, int warp_row,
                                     RowTotal first, RowTotal second) {
  RowTotal totals[2] = {first, second};
  Normalisers rows;
  UNROLLED
  for (int row = 0; row < 2; ++row) {
    rows.is_empty[row] = totals[row].is_empty();
    const float factor = normaliser<kFeatures>(totals[row], p.features, item.head);
    rows.factors[row] = rows.is_empty[row] ? 0.0F : factor;
  }
  write_statistics(item, warp_row, totals);
  return rows;
}

// Afterwards every lane is done with the item.
FULMEN_INLINE void write_output(const ForwardParameters& p, Shared& shared, const Item& item,
                                int warp_row, Sums& o, const Normalisers& rows) {
  if (kConfig.staged_output) wait_for_stores();
  // A row that has seen no key may hold anything.
  if (ptx::any(rows.is_empty[0] || rows.is_empty[1])) {
    o.for_each([&](int row, int /*n*/, float& x) { x = rows.is_empty[row] ? 0.0F : x; });
  }
  o.scale_rows(rows.factors);
  apply_cache_scale<true>(item, o);
  put_rows(p, shared, item, warp_row, o);
  ptx::sync_warp();
}

}  // namespace fulmen::hopper::forward
