// One of q, k, v, out and their gradients, as the GPU kernels see it.
#pragma once

#include <cstddef>
#include <optional>

#include "common/element.h"
#include "common/utility_parameters.h"
#include "plan/workspace.hpp"
#include "problem/problem.hpp"

namespace fulmen::gpu {

// The kernels need rows that are contiguous, a multiple of 16 bytes long and aligned to 16 bytes,
// at strides that are not negative. Any other tensor is repacked: they see a copy in the workspace.
class Operand {
 public:
  Operand(const char* name, const fulmen_layout& layout, bool packed, WorkspaceLayout& workspace);

  const fulmen_layout& layout() const { return layout_; }
  bool is_packed() const { return packed_; }
  bool is_repacked() const { return copy_offset_.has_value(); }

  // `data` is the caller's pointer.
  Rows callers(const void* data) const;
  Rows kernels(const void* data, void* workspace) const;

  CopyParameters copy(const Rows& from, const Rows& to) const;

 private:
  const fulmen_layout& layout_;
  bool packed_;
  std::optional<size_t> copy_offset_;
};

}  // namespace fulmen::gpu
