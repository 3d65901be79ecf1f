#include "problem/layout.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdlib>

#include "problem/error.hpp"
#include "problem/problem.hpp"

namespace fulmen {
namespace {

constexpr int64_t kMaxElements = int64_t{1} << 60;

List strides_of(const fulmen_layout& layout) {
  return {{layout.strides, static_cast<size_t>(layout.rank)}};
}

bool is_addressable(const fulmen_layout& layout) {
  int64_t elements = 1;
  int64_t reach = 0;
  for (int axis = 0; axis < layout.rank; ++axis) {
    const int64_t extent = layout.shape[axis];
    int64_t step = 0;
    if (__builtin_mul_overflow(elements, extent, &elements) || elements > kMaxElements ||
        __builtin_mul_overflow(extent - 1, layout.strides[axis], &step) || step > kMaxElements ||
        step < -kMaxElements) {
      return false;
    }
    reach += std::abs(step);
  }
  return reach <= kMaxElements;
}

// Whether each axis steps over everything that the axes with smaller strides reach. Any slice or
// permutation of a compact tensor does.
bool axes_nest(const fulmen_layout& layout) {
  for (int outer = 0; outer < layout.rank; ++outer) {
    if (layout.shape[outer] == 1) continue;
    const int64_t stride = std::abs(layout.strides[outer]);
    int64_t reach = 0;
    for (int inner = 0; inner < layout.rank; ++inner) {
      if (inner == outer || layout.shape[inner] == 1) continue;
      const int64_t inner_stride = std::abs(layout.strides[inner]);
      if (inner_stride <= stride) reach += inner_stride * (layout.shape[inner] - 1);
    }
    if (stride <= reach) return false;
  }
  return true;
}

}  // namespace

const std::array<TensorField, kTensorFields>& tensor_fields() {
  using enum Access;
  using enum Kind;
  constexpr const char* kTokenAxes = "[batch, tokens, heads, dim]";
  constexpr const char* kRowAxes = "[batch, heads, queries]";
  constexpr const char* kScoreAxes = "[sequences, heads, queries, keys]";
  constexpr const char* kTableAxes = "[sequences, heads, distances]";
  constexpr const char* kBlockAxes = "[sequences, heads, blocks]";
  constexpr const char* kSlotAxes = "[pages, page size, heads, groups]";
#define FULMEN_FIELD(name) #name, &fulmen_problem::name, offsetof(fulmen_arguments, name)
  static constexpr std::array<TensorField, kTensorFields> kFields{{
      {FULMEN_FIELD(q), kTokenAxes, 4, kRead, kRead, kVectorised},
      {FULMEN_FIELD(k), kTokenAxes, 4, kRead, kRead, kVectorised},
      {FULMEN_FIELD(v), kTokenAxes, 4, kRead, kRead, kVectorised},
      {FULMEN_FIELD(out), kTokenAxes, 4, kWrite, kRead, kVectorised},
      {FULMEN_FIELD(lse), kRowAxes, 3, kWrite, kRead},
      {FULMEN_FIELD(row_max), kRowAxes, 3, kWrite, kRead},
      {FULMEN_FIELD(row_sum), kRowAxes, 3, kWrite, kRead},
      {FULMEN_FIELD(dout), kTokenAxes, 4, kNone, kRead, kVectorised},
      {FULMEN_FIELD(dlse), kRowAxes, 3, kNone, kRead},
      {FULMEN_FIELD(dq), kTokenAxes, 4, kNone, kWrite, kVectorised},
      {FULMEN_FIELD(dk), kTokenAxes, 4, kNone, kWrite, kVectorised},
      {FULMEN_FIELD(dv), kTokenAxes, 4, kNone, kWrite, kVectorised},
      {FULMEN_FIELD(q_offsets), "[sequences + 1]", 1, kRead, kRead, kMapped},
      {FULMEN_FIELD(k_offsets), "[sequences + 1]", 1, kRead, kRead, kMapped},
      {FULMEN_FIELD(q_lengths), "[sequences]", 1, kRead, kRead, kMapped},
      {FULMEN_FIELD(k_lengths), "[sequences]", 1, kRead, kRead, kMapped},
      {FULMEN_FIELD(key_ranges), "[batch, heads, queries, 2 or 4]", 4, kRead, kRead, kMapped},
      {FULMEN_FIELD(hidden_queries), "[batch, heads, keys, 2 or 4]", 4, kRead, kRead, kMapped},
      {FULMEN_FIELD(mask), kScoreAxes, 4, kRead, kRead, kMapped},
      {FULMEN_FIELD(blocks), "[sequences, heads, rows, columns]", 4, kRead, kRead, kMapped},
      {FULMEN_FIELD(block_bits), "[blocks, queries, keys / 32]", 3, kRead, kRead, kMapped},
      {FULMEN_FIELD(alibi_slopes), "[sequences, heads]", 2, kRead, kRead},
      {FULMEN_FIELD(bias), kScoreAxes, 4, kRead, kRead, kVectorised},
      {FULMEN_FIELD(bias2), kScoreAxes, 4, kRead, kRead},
      {FULMEN_FIELD(relative_bias), kTableAxes, 3, kRead, kRead},
      {FULMEN_FIELD(position_offsets), "[sequences]", 1, kRead, kRead},
      {FULMEN_FIELD(sinks), "[heads]", 1, kRead, kRead},
      {FULMEN_FIELD(dropout_seed), "[2]", 1, kRead, kRead},
      {FULMEN_FIELD(dropout_mask), kScoreAxes, 4, kRead, kRead},
      {FULMEN_FIELD(weights), kScoreAxes, 4, kWrite, kNone},
      {FULMEN_FIELD(dbias), kScoreAxes, 4, kNone, kWrite},
      {FULMEN_FIELD(dbias2), kScoreAxes, 4, kNone, kWrite},
      {FULMEN_FIELD(drelative_bias), kTableAxes, 3, kNone, kWrite},
      {FULMEN_FIELD(dsinks), "[heads]", 1, kNone, kWrite},
      {FULMEN_FIELD(q_tail), kTokenAxes, 4, kRead, kRead, kVectorised},
      {FULMEN_FIELD(k_tail), kTokenAxes, 4, kRead, kRead, kVectorised},
      {FULMEN_FIELD(dq_tail), kTokenAxes, 4, kNone, kWrite, kVectorised},
      {FULMEN_FIELD(dk_tail), kTokenAxes, 4, kNone, kWrite, kVectorised},
      {FULMEN_FIELD(q_scales), kBlockAxes, 3, kRead, kRead},
      {FULMEN_FIELD(k_scales), kBlockAxes, 3, kRead, kRead},
      {FULMEN_FIELD(v_scales), kBlockAxes, 3, kRead, kRead},
      {FULMEN_FIELD(dout_scales), kBlockAxes, 3, kNone, kRead},
      {FULMEN_FIELD(recent_mask), kScoreAxes, 4, kRead, kRead, kMapped},
      {FULMEN_FIELD(cache_lengths), "[sequences]", 1, kRead, kNone, kMapped},
      {FULMEN_FIELD(cache_starts), "[sequences]", 1, kRead, kNone, kMapped},
      {FULMEN_FIELD(page_table), "[sequences, pages]", 2, kRead, kNone},
      {FULMEN_FIELD(page_offsets), "[sequences + 1]", 1, kRead, kNone, kMapped},
      {FULMEN_FIELD(new_k), kTokenAxes, 4, kRead, kNone},
      {FULMEN_FIELD(new_k_tail), kTokenAxes, 4, kRead, kNone},
      {FULMEN_FIELD(new_v), kTokenAxes, 4, kRead, kNone},
      {FULMEN_FIELD(new_offsets), "[sequences + 1]", 1, kRead, kNone, kMapped},
      {FULMEN_FIELD(rotary_cos), "[positions, pairs]", 2, kRead, kNone},
      {FULMEN_FIELD(rotary_sin), "[positions, pairs]", 2, kRead, kNone},
      {FULMEN_FIELD(rotary_positions), "[sequences]", 1, kRead, kNone},
      {FULMEN_FIELD(rotary_rates), "[pairs]", 1, kRead, kNone},
      {FULMEN_FIELD(k_slot_scales), kSlotAxes, 4, kRead, kNone},
      {FULMEN_FIELD(v_slot_scales), kSlotAxes, 4, kRead, kNone},
      {FULMEN_FIELD(v_offsets), "[sequences + 1]", 1, kRead, kNone},
      {FULMEN_FIELD(out_offsets), "[sequences + 1]", 1, kRead, kNone},
  }};
#undef FULMEN_FIELD
  return kFields;
}

std::ostream& operator<<(std::ostream& stream, List list) {
  stream << '[';
  for (size_t i = 0; i < list.values.size(); ++i) stream << (i == 0 ? "" : ", ") << list.values[i];
  return stream << ']';
}

bool is_empty(const fulmen_layout& layout) {
  return std::ranges::any_of(shape_of(layout), [](int64_t extent) { return extent == 0; });
}

void normalise(const TensorField& field, Access access, fulmen_layout& layout) {
  if (layout.dtype < FULMEN_FLOAT16 || layout.dtype > FULMEN_HIFLOAT8) {
    fail(FULMEN_INVALID_ARGUMENT, field.name, ".dtype is ", layout.dtype,
         ", which is not a fulmen_dtype.");
  }
  if (layout.rank != field.rank) {
    fail(FULMEN_INVALID_ARGUMENT, field.name, " has rank ", layout.rank, ", but must have rank ",
         field.rank, ": ", field.axes, ".");
  }
  const List shape{shape_of(layout)};
  if (std::ranges::min(shape.values) < 0) {
    fail(FULMEN_INVALID_ARGUMENT, field.name, " has shape ", shape,
         ", but no extent may be negative.");
  }
  const bool empty = is_empty(layout);
  if (!empty && !is_addressable(layout)) {
    fail(FULMEN_INVALID_ARGUMENT, field.name, " has shape ", shape, " and strides ",
         strides_of(layout), ", but a tensor may neither hold nor span more than 2^60 elements.");
  }
  if (!empty && access == Access::kWrite && !axes_nest(layout)) {
    fail(FULMEN_INVALID_ARGUMENT, field.name, " has shape ", shape, " and strides ",
         strides_of(layout),
         ", but the elements of an output must not overlap: each axis must step over all that the "
         "axes with smaller strides reach.");
  }
  for (int axis = 0; axis < 4; ++axis) {
    if (empty || axis >= layout.rank || layout.shape[axis] == 1) layout.strides[axis] = 0;
  }
}

}  // namespace fulmen
