#include "problem/reading.hpp"

#include <cfloat>
#include <cmath>

#include "problem/rules.hpp"

namespace fulmen {
namespace {

void refuse_beside(const char* name, const char* other_name, const fulmen_layout& other) {
  if (is_present(other)) fail(kInvalid, name, " and ", other_name, " are both present.");
}

void refuse_appending(const char* name, const Problem& p) {
  if (!p.appends()) return;
  fail(FULMEN_UNSUPPORTED, "new_k is present, but a run with ", name,
       " cannot append. Write the new tokens into the cache first.");
}

void check_rates(const Problem& p) {
  if (!p.rotates_keys()) return;
  refuse_beside("rotary_rates", "rotary_cos", p.rotary_cos);
  refuse_appending("rotary_rates", p);
  expect_dtype("rotary_rates", p.rotary_rates, FULMEN_INT64);
  if (is_empty(p.rotary_rates)) fail(kInvalid, "rotary_rates must have at least one pair.");
  check_rotated_columns("rotary_rates", p.rotary_rates.shape[0], p);
}

void check_slot_scales(const char* name, const fulmen_layout& scales, const fulmen_layout& of,
                       const Problem& p) {
  require("cache_lengths", p.cache_lengths, name);
  refuse_appending(name, p);
  if (!is_eight_bit(of.dtype)) {
    fail(kInvalid, name, " is present, but the cache is ", dtype_name(of.dtype),
         ". Only 8-bit tensors have scales.");
  }
  expect_dtype(name, scales, FULMEN_FLOAT32);
  const auto broadcasts = [&](Axis axis) {
    return scales.shape[axis] == 1 || scales.shape[axis] == of.shape[axis];
  };
  if (!broadcasts(kBatch) || !broadcasts(kToken) || !broadcasts(kHead) ||
      !is_multiple(of.shape[kDim], scales.shape[kDim])) {
    fail(kInvalid, name, " has shape ", List{shape_of(scales)}, ", but its tensor has ",
         List{shape_of(of)},
         ": its first three extents must each be the same or 1, and its last a divisor.");
  }
}

void check_shared_scales(const Problem& p) {
  const fulmen_layout& k = p.k_slot_scales;
  const fulmen_layout& v = p.v_slot_scales;
  bool is_shared = is_present(k) && is_present(v) &&
                   p.k.shape[kDim] / k.shape[kDim] == p.v.shape[kDim] / v.shape[kDim];
  for (const Axis axis : {kBatch, kToken, kHead, kDim}) {
    const bool has_one_group = axis == kDim && v.shape[kDim] == 1;
    is_shared = is_shared && (has_one_group || v.strides[axis] == k.strides[axis]);
  }
  if (is_shared) return;
  fail(kInvalid,
       "v_in_k is set, so v_slot_scales must be the first groups of k_slot_scales, with the same "
       "strides and as many columns in a group.");
}

void check_tail_scale(Problem& p) {
  if (p.tail_scale == 0) {
    p.tail_scale = 1;
    return;
  }
  if (std::isnan(p.tail_scale) || std::abs(p.tail_scale) > FLT_MAX || p.is_backward()) {
    fail(kInvalid, "tail_scale is ", p.tail_scale,
         ", but must fit float32, and must be 0 in the backward pass.");
  }
  require("q_tail", p.q_tail, "tail_scale");
  if (p.tail_scale != 1) refuse_appending("tail_scale", p);
}

}  // namespace

void check_rotated_columns(const char* name, int64_t pairs, const Problem& p) {
  const int64_t front = p.q.shape[kDim];
  const int64_t end = p.rotary_column < front ? front : p.qk_dim;
  if (p.rotary_column < 0 || pairs > (end - p.rotary_column) / 2) {
    fail(kInvalid, name, " has ", pairs, " pairs and rotary_column is ", p.rotary_column,
         ", but the rotated columns must lie within q's ", front, " or within its tail's ",
         p.qk_dim - front, ".");
  }
}

void check_reading(Problem& p) {
  check_rates(p);
  if (is_present(p.k_slot_scales)) {
    check_slot_scales("k_slot_scales", p.k_slot_scales, p.k, p);
    refuse_beside("k_slot_scales", "k_scales", p.k_scales);
  }
  if (is_present(p.v_slot_scales)) {
    check_slot_scales("v_slot_scales", p.v_slot_scales, p.v, p);
    refuse_beside("v_slot_scales", "v_scales", p.v_scales);
  }
  if (p.v_in_k != 0 && p.has_slot_scales()) check_shared_scales(p);
  check_tail_scale(p);
}

}  // namespace fulmen
