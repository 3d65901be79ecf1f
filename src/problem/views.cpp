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

}  // namespace

MaskForms Problem::forms(const fulmen_arguments& a) const {
  if (!is_mapped()) return {};
  const auto& map = blocks.strides;
  const auto& bits = block_bits.strides;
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
                     .last_column = last_of(blocks, 3)}};
}

Dropout Problem::dropout_of(const fulmen_arguments& a) const {
  return {.seed = a.seed,
          .offset = a.seed_offset,
          .seed_and_offset = a.dropout_seed,
          .seed_stride = dropout_seed.strides[0],
          .given = {},
          .keep = keep_level(dropout),
          .scale = dropout == 1 ? 0.0F : static_cast<float>(1 / (1 - dropout))};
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
          .sink_stride = sinks.strides[0]};
}

}  // namespace fulmen
