// A problem's features and one run's pointers, in the terms that the back ends share.
#include <cfloat>

#include "problem/problem.hpp"

namespace fulmen {
namespace {

int32_t last_of(const fulmen_layout& layout, int axis) {
  return static_cast<int32_t>(greater<int64_t>(layout.shape[axis] - 1, 0));
}

RangePairs ranges_of(const fulmen_layout& layout, const int32_t* data, int32_t heads) {
  const auto& strides = layout.strides;
  return {data,
          strides[0],
          strides[1],
          strides[2],
          strides[3],
          static_cast<int32_t>(layout.shape[3] / 2),
          greater(heads / (last_of(layout, 1) + 1), 1)};
}

Bias bias_of(const fulmen_layout& layout, const void* data, float scale) {
  const auto& strides = layout.strides;
  return {data,       strides[0],         strides[1],         strides[2],
          strides[3], last_of(layout, 2), last_of(layout, 3), scale};
}

SlotScales slot_scales_of(const fulmen_layout& layout, const float* data, const fulmen_layout& of) {
  if (!is_present(layout)) return {};
  const auto& strides = layout.strides;
  return {data,
          {strides[0], strides[1], strides[2], strides[3]},
          static_cast<int32_t>(of.shape[kDim] / layout.shape[kDim]),
          static_cast<int32_t>(of.shape[kDim])};
}

}  // namespace

MaskForms Problem::forms(const fulmen_arguments& a) const {
  if (!is_mapped()) return {};
  const auto& map = blocks.strides;
  const auto& bits = block_bits.strides;
  const auto& recent = recent_mask.strides;
  return {.key_ranges = ranges_of(key_ranges, a.key_ranges, heads),
          .hidden_queries = ranges_of(hidden_queries, a.hidden_queries, heads),
          .bits = {},
          .blocks = {.data = a.blocks,
                     .strides = {map[0], map[1], map[2], map[3]},
                     .bits = a.block_bits,
                     .bit_strides = {bits[0], bits[1], bits[2]},
                     .partial_blocks =
                         static_cast<int32_t>(lesser<int64_t>(block_bits.shape[0], INT32_MAX)),
                     .queries = block_queries,
                     .keys = block_keys,
                     .last_row = last_of(blocks, 2),
                     .last_column = last_of(blocks, 3)},
          .recent = {.data = static_cast<const unsigned char*>(a.recent_mask),
                     .strides = {recent[0], recent[1], recent[2], recent[3]},
                     .last_query = last_of(recent_mask, 2),
                     .keys = static_cast<int32_t>(recent_mask.shape[3]),
                     .has_bits = recent_mask.dtype == FULMEN_BIT}};
}

Dropout Problem::dropout_of(const fulmen_arguments& a) const {
  return {.seed = a.seed,
          .offset = a.seed_offset,
          .seed_and_offset = a.dropout_seed,
          .seed_stride = dropout_seed.strides[0],
          .given = {},
          .keep = keep_level(dropout),
          .scale = dropout == 1 ? 0.0F : static_cast<float>(1 / (1 - dropout)),
          .first_query = static_cast<int32_t>(a.dropout_first_query),
          .first_key = static_cast<int32_t>(a.dropout_first_key),
          .first_head = static_cast<int32_t>(a.dropout_heads_before),
          .other_heads = static_cast<int32_t>(a.dropout_heads_before + a.dropout_heads_after)};
}

ScoreTerms Problem::terms(const fulmen_arguments& a) const {
  const auto& table = relative_bias.strides;
  const double factor = softcap == 0 ? 0 : double{scale} / softcap;
  return {.softcap = softcap,
          .softcap_factor = static_cast<float>(clamp<double>(factor, -FLT_MAX, FLT_MAX)),
          .slopes = a.alibi_slopes,
          .slope_strides = {alibi_slopes.strides[0], alibi_slopes.strides[1]},
          .biases = {bias_of(bias, a.bias, bias_scale),
                     bias_of(bias2, a.bias2, bias2_scale),
                     {a.relative_bias, table[0], table[1], 0, table[2], 0,
                      last_of(relative_bias, 2), 1.0F}},
          .relative_center = static_cast<int32_t>(relative_center),
          .top_left = origin.anchor == FULMEN_TOP_LEFT,
          .origin_distance = static_cast<int32_t>(origin.distance),
          .position_offsets = a.position_offsets,
          .position_stride = position_offsets.strides[0],
          .sinks = a.sinks,
          .sink_stride = sinks.strides[0],
          .out_scale = out_scale};
}

Cache Problem::cache(const fulmen_arguments& a) const {
  if (!has_cache()) return {};
  return {.lengths = {a.cache_lengths, cache_lengths.strides[0]},
          .starts = {a.cache_starts, cache_starts.strides[0]},
          .page_offsets = {a.page_offsets, page_offsets.strides[0]},
          .table = a.page_table,
          .row_stride = page_table.strides[0],
          .column_stride = page_table.strides[1],
          .columns = static_cast<int32_t>(page_table.shape[1]),
          .pages = static_cast<int32_t>(k.shape[kBatch]),
          .page_size = static_cast<int32_t>(k.shape[kToken]),
          .capacity = keys,
          .most_keys = most_keys,
          .counting = static_cast<Cache::Counting>(cache_counting),
          .added = {a.new_offsets, nullptr, new_offsets.strides[0], 0, sequences,
                    static_cast<int32_t>(new_k.shape[kToken])}};
}

Rotary Problem::rotary(const fulmen_arguments& a) const {
  return {.cos = a.rotary_cos,
          .sin = a.rotary_sin,
          .cos_strides = {rotary_cos.strides[0], rotary_cos.strides[1]},
          .sin_strides = {rotary_sin.strides[0], rotary_sin.strides[1]},
          .positions = {a.rotary_positions, rotary_positions.strides[0]},
          .length = static_cast<int32_t>(rotary_cos.shape[0]),
          .pairs = static_cast<int32_t>(rotary_cos.shape[1]),
          .first_column = rotary_column,
          .interleaved = rotary_interleaved != 0,
          .same_position = rotary_same_position != 0};
}

MovedTensors Problem::moved(const fulmen_arguments& a) const {
  const auto packing = [&](Packing like, const fulmen_layout& offsets, const int32_t* data,
                           const fulmen_layout& of) {
    like.offsets = data;
    like.offsets_stride = offsets.strides[0];
    like.tokens = static_cast<int32_t>(of.shape[kToken]);
    return is_present(offsets) ? Moved{like} : Moved{};
  };
  return {packing(key_packing(a), v_offsets, a.v_offsets, v),
          packing(query_packing(a), out_offsets, a.out_offsets, out)};
}

Reading Problem::reading(const fulmen_arguments& a) const {
  return {.rates = {.data = a.rotary_rates,
                    .stride = rotary_rates.strides[0],
                    .pairs = static_cast<int32_t>(rotary_rates.shape[0]),
                    .first_column = rotary_column,
                    .interleaved = rotary_interleaved != 0},
          .k_scales = slot_scales_of(k_slot_scales, a.k_slot_scales, k),
          .v_scales = slot_scales_of(v_slot_scales, a.v_slot_scales, v),
          .tail_scale = static_cast<float>(tail_scale)};
}

}  // namespace fulmen
