// A call of either Ascend operator, validated, with its tensors in Fulmen's order of axes.
#pragma once

#include <string>
#include <vector>

#include "compat/job.hpp"
#include "fulmen/ascend.h"

namespace fulmen::compat::ascend {

// Reported as FULMEN_ASCEND_NULL_ARGUMENT.
struct Missing : Failure {
  explicit Missing(const std::string& message) : Failure(FULMEN_INVALID_ARGUMENT, message) {}
};

enum class Pse { kNone, kDense, kBlocksByQuery, kBlocksByKey, kCompressed, kSlopes };

constexpr int64_t kFullAttention = -1;
constexpr int64_t kCompressedRows = 1024;

// The call's strings and integers are not followed after the constructor. Its tensors of tokens are
// [batch, tokens, heads, dim], with a batch of 1 if packed, and atten_mask has four axes.
struct Request : fulmen_ascend_call {
  // If `is_bound`, the lengths are unknown, and the request only serves to measure.
  Request(const fulmen_ascend_call& call, bool is_backward, bool is_bound);

  bool has_dropout() const { return keep_prob < 1; }
  // Of the scales of a tensor whose longest sequence has that many tokens.
  int32_t block_of(const char* name, const Tensor& scales, int64_t tokens) const;

  bool is_backward;
  bool is_bound;
  bool is_packed = false;
  bool has_statistics_in_blocks = false;
  int64_t mode = kFullAttention;
  Pse pse_form = Pse::kNone;

  int64_t batch = 0;    // Sequences.
  int64_t queries = 0;  // Of the longest.
  int64_t keys = 0;
  int64_t scores = 0;  // Over all sequences and heads.
  std::vector<AscendSequence> sequences;
  std::vector<int32_t> q_offsets;  // With one more sequence, of the tokens that are left.
  std::vector<int32_t> k_offsets;
};

// The steps of its Job.
void translate(const Request& request, Job& job);

}  // namespace fulmen::compat::ascend
