// The rotary embedding of rows that are in scratch.
#pragma once

#include "cpu/kernels.hpp"
#include "problem/problem.hpp"

namespace fulmen::cpu {

class Rotation {
 public:
  Rotation() = default;
  Rotation(const Problem& problem, const fulmen_arguments& arguments)
      : rotary_(problem.rotary(arguments)),
        table_dtype_(problem.rotary_cos.dtype),
        dtype_(problem.dtype) {}

  bool is_on() const { return rotary_.cos != nullptr; }
  bool changes(Span columns) const { return is_on() && columns.contains(rotary_.first_column); }
  int64_t position(const CachedKeys& keys, int32_t sequence, int32_t token, bool is_query) const {
    return rotary_.position(keys, sequence, token, is_query);
  }

  // Rotates the row and rounds it to q's type. It holds these columns, padded to whole vectors.
  void apply(const Kernels& kernels, float* row, Span columns, int64_t position) const;

 private:
  Rotary rotary_{};
  int32_t table_dtype_ = FULMEN_ABSENT;
  int32_t dtype_ = FULMEN_ABSENT;
};

}  // namespace fulmen::cpu
