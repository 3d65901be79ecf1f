// One of q, k, v, out and their gradients, as the Hopper kernels see it.
#pragma once

#include <cstddef>
#include <optional>

#include "common/element.h"
#include "common/tensor_map.h"
#include "common/utility_parameters.h"
#include "plan/workspace.hpp"
#include "problem/problem.hpp"

namespace fulmen::hopper {

// The kernels need rows that are contiguous, a multiple of 16 bytes long and aligned to 16 bytes,
// at strides that are not negative. Any other tensor is repacked: they see a copy in the workspace.
class Operand {
 public:
  Operand(const fulmen_layout& layout, bool packed, WorkspaceLayout& workspace);

  bool is_repacked() const { return copy_offset_.has_value(); }

  // `data` is the caller's pointer.
  Rows callers(const void* data) const;
  Rows kernels(const void* data, void* workspace) const;
  TensorMap map(const void* data, void* workspace, int box_rows) const;

  CopyParameters copy(const Rows& from, const Rows& to) const;

 private:
  const fulmen_layout& layout_;
  bool packed_;
  std::optional<size_t> copy_offset_;
};

}  // namespace fulmen::hopper
