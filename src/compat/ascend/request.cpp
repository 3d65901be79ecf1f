#include "compat/ascend/request.hpp"

#include <algorithm>
#include <cctype>
#include <cmath>

#include "problem/rules.hpp"

namespace fulmen::compat::ascend {
namespace {

using Call = fulmen_ascend_call;

enum Role {
  kRequired = 1,
  kOfGradient = 2,
  kByQuery = 4,  // In the input layout, with the query's heads.
  kByKey = 8,
};

struct Field {
  const char* name;
  Tensor Call::*tensor;
  int roles = 0;
};

#define FULMEN_FIELD(name) #name, &Call::name
constexpr Field kFields[] = {{FULMEN_FIELD(query), kRequired | kByQuery},
                             {FULMEN_FIELD(key), kRequired | kByKey},
                             {FULMEN_FIELD(value), kRequired | kByKey},
                             {FULMEN_FIELD(query_rope), kByQuery},
                             {FULMEN_FIELD(key_rope), kByKey},
                             {FULMEN_FIELD(attention_out), kRequired | kByQuery},
                             {FULMEN_FIELD(softmax_max), kRequired},
                             {FULMEN_FIELD(softmax_sum), kRequired},
                             {FULMEN_FIELD(atten_mask)},
                             {FULMEN_FIELD(pse)},
                             {FULMEN_FIELD(sink)},
                             {FULMEN_FIELD(drop_mask)},
                             {FULMEN_FIELD(d_scale_q)},
                             {FULMEN_FIELD(d_scale_k)},
                             {FULMEN_FIELD(d_scale_v)},
                             {FULMEN_FIELD(p_scale)},
                             {FULMEN_FIELD(dy), kOfGradient | kRequired | kByQuery},
                             {FULMEN_FIELD(d_scale_dy), kOfGradient},
                             {FULMEN_FIELD(d_scale_o), kOfGradient},
                             {FULMEN_FIELD(ds_scale), kOfGradient},
                             {FULMEN_FIELD(dq), kOfGradient | kRequired | kByQuery},
                             {FULMEN_FIELD(dk), kOfGradient | kRequired | kByKey},
                             {FULMEN_FIELD(dv), kOfGradient | kRequired | kByKey},
                             {FULMEN_FIELD(dq_rope), kOfGradient | kByQuery},
                             {FULMEN_FIELD(dk_rope), kOfGradient | kByKey},
                             {FULMEN_FIELD(dpse), kOfGradient},
                             {FULMEN_FIELD(dsink), kOfGradient}};
#undef FULMEN_FIELD

List shape(const Tensor& tensor) { return {shape_of(tensor.layout)}; }

bool has_shape(const Tensor& tensor, Extents extents) {
  return std::ranges::equal(shape_of(tensor.layout), extents);
}

void check_range(const char* name, int64_t value, int64_t first, int64_t last) {
  if (value < first || value > last) {
    fail(kInvalid, name, " is ", value, ", but must be from ", first, " to ", last, ".");
  }
}

void check_tensor(const Field& field, Request& r) {
  Tensor& tensor = r.*field.tensor;
  const bool is_used = r.is_backward || (field.roles & kOfGradient) == 0;
  if (!is_given(tensor)) {
    if (is_used && (field.roles & kRequired) != 0) throw Missing(concat(field.name, " is absent."));
    tensor = {};
    return;
  }
  if (!is_used) fail(kInvalid, field.name, " belongs to the gradient's operator.");
  if (tensor.layout.rank < 1 || tensor.layout.rank > 4) {
    fail(kInvalid, field.name, " has rank ", tensor.layout.rank, ", but must have 1 to 4 axes.");
  }
  normalise({.name = field.name, .rank = tensor.layout.rank}, Access::kRead, tensor.layout);
  if (tensor.data == nullptr && !r.is_bound && !is_empty(tensor.layout)) {
    throw Missing(concat(field.name, " has shape ", shape(tensor), ", but its data is null."));
  }
  if (reinterpret_cast<uintptr_t>(tensor.data) % element_bytes(tensor.layout.dtype) != 0) {
    fail(kInvalid, field.name, " is at ", tensor.data, ", but must be aligned to its elements.");
  }
}

// In `layout`, H stands for the heads and their columns together.
Tensor by_token(const char* name, const Tensor& tensor, const std::string& layout, int64_t heads) {
  const auto& from = tensor.layout;
  if (from.rank != std::ssize(layout)) {
    fail(kInvalid, name, " has shape ", shape(tensor), ", but input_layout is ", layout, ".");
  }
  Tensor result = strided(tensor.data, from.dtype, {1, 0, 0, 0}, {});
  auto& to = result.layout;
  for (int axis = 0; axis < from.rank; ++axis) {
    const size_t place = std::string_view("BBSTNNDH").find(layout[axis]) / 2;
    to.shape[place] = from.shape[axis];
    to.strides[place] = from.strides[axis];
  }
  if (layout.back() == 'H' && heads > 0 && to.shape[kDim] % heads == 0) {
    to.shape[kHead] = heads;
    to.shape[kDim] /= heads;
    to.strides[kHead] = to.shape[kDim] * to.strides[kDim];
  }
  if (to.shape[kHead] != heads || heads < 1) {
    fail(kInvalid, name, " has shape ", shape(tensor), " in input_layout ", layout,
         ", but by head_num it must hold ", heads, " heads, and at least one.");
  }
  check_range("the number of tokens", to.shape[kToken], 0, kMaxExtent);
  check_range("the batch", to.shape[kBatch], 0, kMaxExtent);
  return result;
}

void read_layouts(Request& r) {
  if (r.input_layout == nullptr) throw Missing("input_layout is null.");
  std::string layout = r.input_layout;
  for (char& c : layout) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  r.is_packed = layout == "TND";
  if (!r.is_packed && layout != "BSH" && layout != "SBH" && layout != "BSND" && layout != "BNSD") {
    fail(kInvalid, "input_layout is ", r.input_layout,
         ", but must be BSH, SBH, BSND, BNSD or TND.");
  }
  const int64_t dim = by_token("query", r.query, layout, r.head_num).layout.shape[kDim];
  const auto& key = r.key.layout.shape;
  const int64_t kv_heads =
      layout.back() == 'H' ? key[2] / greater<int64_t>(dim, 1) : key[layout.find('N')];
  for (const auto& [name, tensor, roles] : kFields) {
    if (!is_given(r.*tensor) || (roles & (kByQuery | kByKey)) == 0) continue;
    r.*tensor = by_token(name, r.*tensor, layout, (roles & kByKey) != 0 ? kv_heads : r.head_num);
  }
}

std::vector<int32_t> offsets_of(const char* name, const fulmen_integers& ends, int64_t tokens,
                                const Request& r) {
  if (ends.count == 0 || (ends.values == nullptr && !r.is_bound)) {
    throw Missing(concat(name, " is absent, but TND needs it."));
  }
  std::vector<int32_t> offsets(ends.count + 1);
  int64_t used = r.is_bound ? 0 : ends.count;
  while (used > 0 && ends.values[used - 1] == 0) --used;
  for (int64_t n = 0; n < ends.count; ++n) {
    const int64_t end = n < used ? ends.values[n] : offsets[n];
    if (end < offsets[n] || end > tokens) {
      fail(kInvalid, name, "[", n, "] is ", end, ", but must be from the ", offsets[n],
           " before it to the ", tokens, " tokens.");
    }
    offsets[n + 1] = static_cast<int32_t>(end);
  }
  return offsets;
}

void apply_bound(const char* name, int64_t bound, int64_t tokens, int64_t& longest, bool is_bound) {
  if (is_bound) longest = bound > 0 ? lesser(bound, tokens) : tokens;
  if (bound != 0 && bound < longest) {
    fail(kInvalid, name, " is ", bound, ", but a sequence has ", longest, " tokens.");
  }
}

void read_sequences(Request& r) {
  const int64_t q_tokens = r.query.layout.shape[kToken];
  const int64_t k_tokens = r.key.layout.shape[kToken];
  r.batch = r.is_packed ? r.actual_seq_qlen.count : r.query.layout.shape[kBatch];
  if (r.is_packed) {
    check_range("actual_seq_qlen.count", r.batch, 0, kMaxExtent);
    if (r.actual_seq_kvlen.count != r.batch) {
      fail(kInvalid, "actual_seq_qlen has ", r.batch, " entries, but actual_seq_kvlen has ",
           r.actual_seq_kvlen.count, ".");
    }
    r.q_offsets = offsets_of("actual_seq_qlen", r.actual_seq_qlen, q_tokens, r);
    r.k_offsets = offsets_of("actual_seq_kvlen", r.actual_seq_kvlen, k_tokens, r);
    r.q_offsets.push_back(static_cast<int32_t>(q_tokens));
  } else if ((r.actual_seq_qlen.count | r.actual_seq_kvlen.count | r.max_seq_qlen |
              r.max_seq_kvlen) != 0) {
    fail(kInvalid, "an actual_seq or max_seq field is set, but input_layout is not TND.");
  } else {
    r.queries = q_tokens;
    r.keys = k_tokens;
  }
  AscendSequence next{};
  for (int64_t n = 0; n < r.batch; ++n) {
    next.queries = r.is_packed ? r.q_offsets[n + 1] - r.q_offsets[n] : static_cast<int>(q_tokens);
    next.keys = r.is_packed ? r.k_offsets[n + 1] - r.k_offsets[n] : static_cast<int>(k_tokens);
    r.sequences.push_back(next);
    r.queries = greater<int64_t>(r.queries, next.queries);
    r.keys = greater<int64_t>(r.keys, next.keys);
    next.scores_before += int64_t{next.queries} * next.keys;
    next.counters_before += int64_t{next.queries} * ceil_div(next.keys, kScoresByCounter);
    next.keys_before += next.keys;
    if (__builtin_mul_overflow(next.scores_before, r.head_num, &r.scores) || r.scores >> 60 != 0) {
      fail(kInvalid, "the call has more than 2^60 scores.");
    }
  }
  apply_bound("max_seq_qlen", r.max_seq_qlen, q_tokens, r.queries, r.is_bound);
  apply_bound("max_seq_kvlen", r.max_seq_kvlen, k_tokens, r.keys, r.is_bound);
}

void read_statistics(Request& r) {
  const std::string layout = r.softmax_layout == nullptr ? "" : r.softmax_layout;
  if (!layout.empty() && layout != "same_as_input") {
    fail(kInvalid, "softmax_layout is ", layout, ", but must be empty or same_as_input.");
  }
  r.has_statistics_in_blocks = r.is_packed && layout.empty();
  const int64_t tokens = r.query.layout.shape[kToken];
  for (const auto& [name, tensor] :
       {std::pair{"softmax_max", r.softmax_max}, std::pair{"softmax_sum", r.softmax_sum}}) {
    expect_dtype(name, tensor.layout, FULMEN_FLOAT32);
    const int64_t copies = tensor.layout.shape[tensor.layout.rank - 1] == 1 ? 1 : 8;
    Tensor wanted = r.is_packed
                        ? compact(nullptr, FULMEN_FLOAT32, {tokens, r.head_num, copies})
                        : compact(nullptr, FULMEN_FLOAT32, {r.batch, r.head_num, tokens, copies});
    expect_shape(name, tensor.layout, shape_of(wanted.layout), "a row for each query and head");
    const TensorField field{.name = name, .rank = wanted.layout.rank};
    normalise(field, Access::kRead, wanted.layout);
    if (r.has_statistics_in_blocks &&
        !std::ranges::equal(tensor.layout.strides, wanted.layout.strides)) {
      fail(kInvalid, name, " holds a block for each sequence, so it must be compact.");
    }
    fulmen_layout own = tensor.layout;
    normalise(field, r.is_backward ? Access::kRead : Access::kWrite, own);
  }
}

void check_atten_mask(Request& r) {
  Tensor& mask = r.atten_mask;
  expect_dtype("atten_mask", mask.layout, FULMEN_BOOL);
  if (r.is_packed ? r.mode == 5 : r.mode >= 7) {
    fail(kInvalid, "sparse_mode ", r.mode, " does not go with input_layout ", r.input_layout, ".");
  }
  const fulmen_layout given = mask.layout;
  const bool is_full = r.mode <= 1 || r.mode == 5;
  const int64_t rows = is_full ? r.queries : r.mode == 6 ? 3072 : 2048;
  const int64_t columns = is_full ? r.keys : 2048;
  bool fits = has_shape(mask, {rows, columns});
  if (is_full && r.is_packed) {
    fits = given.rank == 2 && (r.is_bound || (given.shape[0] >= rows && given.shape[1] >= columns));
  } else if (is_full && given.rank == 4) {
    fits = given.shape[2] == rows && given.shape[3] == columns;
  }
  if (!fits) {
    fail(kInvalid, "atten_mask has shape ", shape(mask), ", but sparse_mode ", r.mode,
         " needs one of [", rows, ", ", columns, "].");
  }
  if (given.rank == 2) {
    mask = strided(mask.data, FULMEN_BOOL, {1, 1, given.shape[0], given.shape[1]},
                   {0, 0, given.strides[0], given.strides[1]});
  }
  if (!is_full) mask = {};
}

// Returns the sequences that pre_tokens and next_tokens apply to.
std::span<AscendSequence> banded(Request& r) {
  if (r.mode == 0 || r.mode == 4) return r.sequences;
  std::span<AscendSequence> found;
  for (AscendSequence& sequence : r.sequences) {
    if (sequence.queries > 0 && (r.mode == 7 || (r.mode == 8 && found.empty()))) {
      found = {&sequence, 1};
    }
  }
  return found;
}

void read_band(Request& r) {
  constexpr int64_t kFar = int64_t{1} << 40;
  r.pre_tokens = clamp(r.pre_tokens, -kFar, kFar);
  r.next_tokens = clamp(r.next_tokens, -kFar, kFar);
  for (AscendSequence& s : r.sequences) {
    s.low = -s.queries;
    s.high = r.mode == 8 ? 0 : s.keys - s.queries;
  }
  bool has_scores = false;
  bool meets = false;
  for (AscendSequence& s : banded(r)) {
    const int64_t shift = r.mode == 0 ? 0 : s.keys - s.queries;
    s.low = static_cast<int32_t>(clamp<int64_t>(shift - r.pre_tokens, -s.queries, s.keys));
    s.high = static_cast<int32_t>(clamp<int64_t>(shift + r.next_tokens, -s.queries, s.keys));
    if (s.queries == 0 || s.keys == 0) continue;
    has_scores = true;
    meets |= s.low <= s.high && s.low < s.keys && s.high > -s.queries;
  }
  if (has_scores && !meets) {
    fail(kInvalid, "pre_tokens is ", r.pre_tokens, " and next_tokens is ", r.next_tokens,
         ", which hides every key.");
  }
}

void read_prefixes(Request& r) {
  if (r.prefix.count != r.batch) {
    fail(kInvalid, "prefix has ", r.prefix.count, " entries, but sparse_mode ", r.mode,
         " needs one for each of the ", r.batch, " sequences.");
  }
  for (int64_t n = 0; n < r.batch && !r.is_bound; ++n) {
    if (r.prefix.values == nullptr) throw Missing("prefix.values is null.");
    check_range("an entry of prefix", r.prefix.values[n], 0, r.sequences[n].keys);
    r.sequences[n].prefix = static_cast<int32_t>(r.prefix.values[n]);
  }
}

void read_mask(Request& r) {
  check_range("sparse_mode", r.sparse_mode, 0, 8);
  if (!is_given(r.atten_mask)) return;
  r.mode = r.sparse_mode;
  check_atten_mask(r);
  read_band(r);
  if (r.mode == 5 || r.mode == 6) read_prefixes(r);
}

Pse read_slopes(Request& r) {
  if (!has_shape(r.pse, {r.head_num}) && !has_shape(r.pse, {r.batch, r.head_num})) {
    fail(kInvalid, "pse has shape ", shape(r.pse), ", but pse_type ", r.pse_type,
         " needs slopes of [", r.head_num, "] or [", r.batch, ", ", r.head_num, "].");
  }
  check_range("q_start_idx", r.q_start_idx, -kMaxExtent / 2, kMaxExtent / 2);
  check_range("kv_start_idx", r.kv_start_idx, -kMaxExtent / 2, kMaxExtent / 2);
  if (r.mode == 8) r.sequences[0].position = static_cast<int32_t>(r.q_start_idx - r.kv_start_idx);
  return Pse::kSlopes;
}

Pse read_compressed(const Request& r) {
  const bool has_band = r.mode == 0 || r.mode == 4 || r.mode >= 7;
  const bool is_causal = r.mode == 2 || r.mode == 3 || (has_band && r.next_tokens <= 0);
  const bool is_square =
      std::ranges::all_of(r.sequences, [](const auto& s) { return s.queries == s.keys; });
  if (!is_causal || !is_square || (r.pse.layout.shape[3] < r.keys && !r.is_bound)) {
    fail(kInvalid, "pse has shape ", shape(r.pse),
         ", which is compressed ALiBi. That needs a causal sparse_mode with its atten_mask, as "
         "many queries as keys, and a column for each key.");
  }
  return Pse::kCompressed;
}

Pse read_pse(Request& r) {
  const fulmen_layout& pse = r.pse.layout;
  check_range("pse_type", r.pse_type, 0, 3);
  expect_float("pse", pse);
  if (is_given(r.dpse)) require("pse", pse, "dpse");
  expect_dtype("dpse", r.dpse.layout, pse.dtype, ", as pse is");
  expect_shape("dpse", r.dpse.layout, shape_of(pse), "that of pse");
  if (r.pse_type >= 2) {
    if (!is_given(r.pse)) throw Missing("pse is absent, but pse_type 2 and 3 need slopes.");
    return read_slopes(r);
  }
  if (!is_given(r.pse)) return Pse::kNone;
  if (pse.rank == 4 && pse.shape[2] == kCompressedRows &&
      (r.is_packed || r.queries > kCompressedRows)) {
    return read_compressed(r);
  }
  if (!r.is_packed && pse.rank == 4 && pse.shape[3] == r.keys) return Pse::kDense;
  if (r.is_packed && pse.rank == 1) {
    if (r.is_bound || pse.shape[0] == r.scores) return Pse::kBlocksByQuery;
    if (pse.shape[0] == r.head_num * r.k_offsets.back()) return Pse::kBlocksByKey;
  }
  fail(kInvalid, "pse has shape ", shape(r.pse), ", which fits none of its forms for ", r.head_num,
       " heads, ", r.queries, " queries, ", r.keys, " keys and ", r.scores, " scores.");
}

void check_dropout(const Request& r) {
  if (std::isnan(r.keep_prob) || r.keep_prob <= 0 || r.keep_prob > 1) {
    fail(kInvalid, "keep_prob is ", r.keep_prob, ", but must be above 0 and at most 1.");
  }
  if (!is_given(r.drop_mask)) return;
  if (!r.has_dropout()) fail(kInvalid, "drop_mask is given, but keep_prob is 1.");
  const fulmen_layout& mask = r.drop_mask.layout;
  expect_dtype("drop_mask", mask, FULMEN_BIT);
  if (mask.rank != 1 || mask.shape[0] < r.scores || (mask.shape[0] > 1 && mask.strides[0] != 1)) {
    fail(kInvalid, "drop_mask has shape ", shape(r.drop_mask),
         ", but must be one compact row, with a bit for each of the ", r.scores, " scores.");
  }
}

}  // namespace

Request::Request(const Call& call, bool is_backward, bool is_bound)
    : Call(call), is_backward(is_backward), is_bound(is_bound) {
  for (const Field& field : kFields) check_tensor(field, *this);
  check_range("inner_precise", inner_precise, 0, 2);
  for (const auto& [name, factor] : {std::pair{"p_scale", p_scale}, {"ds_scale", ds_scale}}) {
    expect_dtype(name, factor.layout, FULMEN_FLOAT32);
    expect_shape(name, factor.layout, std::array<int64_t, 1>{1}, "one number");
  }
  read_layouts(*this);
  read_sequences(*this);
  read_statistics(*this);
  read_mask(*this);
  pse_form = read_pse(*this);
  check_dropout(*this);
}

int32_t Request::block_of(const char* name, const Tensor& scales, int64_t tokens) const {
  const auto& extents = scales.layout.shape;
  expect_dtype(name, scales.layout, FULMEN_FLOAT32);
  for (const int32_t block : {128, 256, 512}) {
    const bool fits = (is_bound && is_packed) || ceil_div<int64_t>(tokens, block) == extents[2];
    if (fits && scales.layout.rank == 4 && extents[3] == 1) return block;
  }
  fail(kInvalid, name, " has shape ", shape(scales),
       ", but must be [batch, heads, blocks, 1], where the ", tokens,
       " tokens fall into blocks of 128, 256 or 512.");
}

}  // namespace fulmen::compat::ascend
