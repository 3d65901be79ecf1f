#include "fields.hpp"

#include <array>

#include "fulmen/fulmen.h"

namespace fulmen::python {
namespace {

namespace nb = nanobind;
using enum Kind;

// clang-format off
#define TENSOR(name, kind) \
  Field{#name, kind, offsetof(fulmen_problem, name), offsetof(fulmen_arguments, name)}
#define NUMBER(name, kind) Field{#name, kind, offsetof(fulmen_problem, name), 0}
#define ARGUMENT(name, kind) Field{#name, kind, 0, offsetof(fulmen_arguments, name)}
// clang-format on

constexpr std::array kFields{
    TENSOR(q, kVectorised),
    TENSOR(k, kVectorised),
    TENSOR(v, kVectorised),
    TENSOR(out, kVectorised),
    TENSOR(lse, kTensor),
    TENSOR(row_max, kTensor),
    TENSOR(row_sum, kTensor),
    TENSOR(dout, kVectorised),
    TENSOR(dlse, kTensor),
    TENSOR(dq, kVectorised),
    TENSOR(dk, kVectorised),
    TENSOR(dv, kVectorised),
    TENSOR(q_offsets, kTensor),
    TENSOR(k_offsets, kTensor),
    TENSOR(q_lengths, kTensor),
    TENSOR(k_lengths, kTensor),
    TENSOR(key_ranges, kTensor),
    TENSOR(hidden_queries, kTensor),
    TENSOR(mask, kTensor),
    TENSOR(blocks, kTensor),
    TENSOR(block_bits, kTensor),
    TENSOR(alibi_slopes, kTensor),
    TENSOR(bias, kVectorised),
    TENSOR(bias2, kTensor),
    TENSOR(relative_bias, kTensor),
    TENSOR(position_offsets, kTensor),
    TENSOR(sinks, kTensor),
    TENSOR(dropout_seed, kTensor),
    TENSOR(dropout_mask, kTensor),
    TENSOR(weights, kTensor),
    TENSOR(dbias, kTensor),
    TENSOR(dbias2, kTensor),
    TENSOR(drelative_bias, kTensor),
    TENSOR(dsinks, kTensor),
    TENSOR(q_tail, kVectorised),
    TENSOR(k_tail, kVectorised),
    TENSOR(dq_tail, kVectorised),
    TENSOR(dk_tail, kVectorised),
    TENSOR(q_scales, kTensor),
    TENSOR(k_scales, kTensor),
    TENSOR(v_scales, kTensor),
    TENSOR(dout_scales, kTensor),
    TENSOR(recent_mask, kTensor),
    TENSOR(cache_lengths, kTensor),
    TENSOR(cache_starts, kTensor),
    TENSOR(page_table, kTensor),
    TENSOR(page_offsets, kTensor),
    TENSOR(new_k, kTensor),
    TENSOR(new_k_tail, kTensor),
    TENSOR(new_v, kTensor),
    TENSOR(new_offsets, kTensor),
    TENSOR(rotary_cos, kTensor),
    TENSOR(rotary_sin, kTensor),
    TENSOR(rotary_positions, kTensor),
    TENSOR(rotary_rates, kTensor),
    TENSOR(k_slot_scales, kTensor),
    TENSOR(v_slot_scales, kTensor),
    TENSOR(v_offsets, kTensor),
    TENSOR(out_offsets, kTensor),
    NUMBER(scale, kScale),
    NUMBER(deterministic, kInt64),
    NUMBER(block_queries, kInt32),
    NUMBER(block_keys, kInt32),
    NUMBER(has_tile_map, kInt64),
    NUMBER(softcap, kFloat),
    NUMBER(alibi, kInt32),
    NUMBER(bias_scale, kFloat),
    NUMBER(bias2_scale, kFloat),
    NUMBER(relative_center, kInt64),
    NUMBER(dropout, kDouble),
    NUMBER(q_scale_block, kInt32),
    NUMBER(k_scale_block, kInt32),
    NUMBER(v_scale_block, kInt32),
    NUMBER(dout_scale_block, kInt32),
    NUMBER(cache_counting, kInt32),
    NUMBER(v_in_k, kInt32),
    NUMBER(rotary_column, kInt32),
    NUMBER(rotary_interleaved, kInt16),
    NUMBER(rotary_same_position, kInt16),
    NUMBER(batch_invariant, kInt32),
    NUMBER(free_multiprocessors, kInt32),
    NUMBER(out_scale, kFloat),
    NUMBER(tail_scale, kDouble),
    Field{"band", kBand, offsetof(fulmen_problem, left), 0},
    Field{"origin_anchor", kInt64, offsetof(fulmen_problem, origin.anchor), 0},
    Field{"origin_distance", kInt64, offsetof(fulmen_problem, origin.distance), 0},
    Field{"format", kFormat, 0, 0},
    Field{"cache_format", kFormat, 0, 0},
    Field{"dout_format", kDoutFormat, 0, 0},
    ARGUMENT(seed, kSeed),
    ARGUMENT(seed_offset, kSeed),
    ARGUMENT(dropout_first_query, kSeed),
    ARGUMENT(dropout_first_key, kSeed),
    ARGUMENT(dropout_heads_before, kSeed),
    ARGUMENT(dropout_heads_after, kSeed),
    ARGUMENT(status, kStatus),
    ARGUMENT(tile_map, kTileMap),
};

#undef TENSOR
#undef NUMBER
#undef ARGUMENT

static_assert(kFields.size() <= kMostFields);
static_assert(offsetof(fulmen_problem, right) ==
              offsetof(fulmen_problem, left) + sizeof(fulmen_bound));

nb::dict indices_by_name() {
  nb::dict indices;
  for (const Field& field : kFields) {
    // Interned names are found by their address.
    const nb::object name = nb::steal(PyUnicode_InternFromString(field.name));
    if (!name.is_valid()) throw nb::python_error();
    indices[name] = index_of(field);
  }
  return indices;
}

}  // namespace

const Field& field_at(size_t index) { return kFields[index]; }

size_t index_of(const Field& field) { return &field - kFields.data(); }

const Field* find_field(std::string_view name) {
  for (const Field& field : kFields) {
    if (name == field.name) return &field;
  }
  return nullptr;
}

const Field& field_named(const char* name) { return field_named(nb::str(name)); }

const Field& field_named(nb::handle name) {
  // No guard of the compiler's: a thread that waited for one would keep the GIL from its holder.
  static nb::handle indices;
  if (!indices.is_valid()) indices = indices_by_name().release();
  PyObject* index = PyDict_GetItem(indices.ptr(), name.ptr());
  if (index == nullptr) {
    nb::raise_type_error("attention: the problem has no field %s.", nb::repr(name).c_str());
  }
  return kFields[PyLong_AsSize_t(index)];
}

}  // namespace fulmen::python
