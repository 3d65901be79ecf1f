// A result that is a sum, and the parts in which blocks compute it.
#pragma once

#include <cstddef>

#include "gpu/device.hpp"
#include "plan/workspace.hpp"
#include "problem/problem.hpp"
#include "sums/parameters.h"

namespace fulmen::gpu {

struct RowKernels {
  static RowKernels load(const DeviceScope& scope, const DeviceProperties& device,
                         const Problem& problem);

  const DeviceProperties* device = nullptr;
  Kernel row_terms;
  Kernel sum_sinks;
  Kernel add_parts;
};

// `layout` has the four axes of the scores.
sums::Target target_of(const fulmen_layout& layout, float factor, void* data);

// A single part goes straight to the result. More go to the workspace in fp32, and finish() adds
// them in a fixed order. With no parts, it writes zeros.
class Sum {
 public:
  // `layout` has the four axes of the scores, and is not empty.
  Sum(const fulmen_layout& layout, float factor, int32_t parts, WorkspaceLayout& workspace);

  int32_t parts() const { return parts_; }
  sums::Target target(void* result, void* workspace) const;
  void finish(const RowKernels& kernels, void* result, const fulmen_arguments& arguments) const;

 private:
  sums::Target result_;
  int64_t elements_ = 1;
  int32_t parts_;
  size_t parts_offset_ = 0;
};

}  // namespace fulmen::gpu
