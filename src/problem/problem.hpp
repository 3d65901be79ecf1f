// A validated attention problem. Back ends trust what it says.
#pragma once

#include <cstdint>

#include "common/visibility.h"
#include "fulmen/fulmen.h"

namespace fulmen {

// Axes of q, k, v, out and their gradients.
enum Axis { kBatch, kToken, kHead, kDim };

constexpr int64_t kMaxExtent =
    1'000'000'000;  // Of the batch, the tokens, the heads, the sequences.
constexpr int64_t kMaxHeadDim = 1024;

inline bool is_present(const fulmen_layout& layout) { return layout.dtype != FULMEN_ABSENT; }

inline int64_t element_bytes(int32_t dtype) {
  return dtype == FULMEN_FLOAT16 || dtype == FULMEN_BFLOAT16 ? 2 : 4;
}

const char* dtype_name(int32_t dtype);

// The caller's description, in which every axis of extent 1 has been given stride 0, together with
// what follows from it.
struct Problem : fulmen_problem {
  // Throws a Failure that names the argument, the rule and the values received.
  explicit Problem(const fulmen_problem& description);

  int32_t dtype;
  int32_t batch;
  int32_t queries;  // The extent of q's token axis: of all sequences together, if packed.
  int32_t keys;
  int32_t heads;
  int32_t kv_heads;
  int32_t qk_dim;
  int32_t v_dim;
  int32_t sequences;  // The batch, unless packed.
  BandRule band;
  // `scale` is filled in even where the caller left it to the default.

  bool is_backward() const { return pass == FULMEN_BACKWARD; }
  bool is_packed() const { return is_present(q_offsets); }
  bool has_ranges() const { return is_present(key_ranges); }
  int32_t group() const { return kv_heads == 0 ? 1 : heads / kv_heads; }

  Packing query_packing(const fulmen_arguments& a) const {
    return {a.q_offsets,          a.q_lengths, q_offsets.strides[0],
            q_lengths.strides[0], sequences,   queries};
  }
  Packing key_packing(const fulmen_arguments& a) const {
    return {a.k_offsets, a.k_lengths, k_offsets.strides[0], k_lengths.strides[0], sequences, keys};
  }
  KeyRanges ranges(const fulmen_arguments& a) const {
    return {a.key_ranges, key_ranges.strides[0], key_ranges.strides[2], key_ranges.strides[3]};
  }

  // Throws unless the pointers fit the layouts and the device, and, where the host can read them,
  // the offsets and lengths are valid.
  void check(const fulmen_arguments& arguments) const;
};

}  // namespace fulmen
