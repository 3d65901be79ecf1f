#include "gpu/sum.hpp"

#include <bit>

#include "gpu/features.hpp"
#include "gpu/helper_programs.hpp"

namespace fulmen::gpu {

RowKernels RowKernels::load(const DeviceScope& scope, const DeviceProperties& device,
                            const Problem& problem) {
  const Program program = helper_for(problem, rows_program, device);
  const auto load = [&](const char* entry) {
    return load_kernel(scope, program, entry, kUtilityThreads, 0);
  };
  return {&device, load("fulmen_row_terms"), load("fulmen_sum_sinks"), load("fulmen_add_parts")};
}

sums::Target target_of(const fulmen_layout& layout, float factor, void* data) {
  sums::Target to{};
  to.data = data;
  to.element = element_of_dtype(layout.dtype);
  to.factor = factor;
  for (int axis = 0; axis < 4; ++axis) {
    to.strides[axis] = layout.strides[axis];
    to.extents[axis] = static_cast<int32_t>(layout.shape[axis]);
  }
  return to;
}

Sum::Sum(const fulmen_layout& layout, float factor, int32_t parts, WorkspaceLayout& workspace)
    : result_(target_of(layout, factor, nullptr)), parts_(parts) {
  for (int axis = 0; axis < 4; ++axis) elements_ *= layout.shape[axis];
  if (parts > 1) parts_offset_ = workspace.reserve({parts, elements_, sizeof(float)});
}

sums::Target Sum::target(void* result, void* workspace) const {
  sums::Target to = result_;
  to.data = result;
  if (parts_ == 1) return to;
  to.data = static_cast<char*>(workspace) + parts_offset_;
  to.element = Element::kFloat32;
  to.factor = 1;
  to.part_stride = 1;
  for (int axis = 3; axis >= 0; --axis) {
    to.strides[axis] = to.part_stride;
    to.part_stride *= to.extents[axis];
  }
  return to;
}

void Sum::finish(const RowKernels& kernels, void* result, const fulmen_arguments& arguments) const {
  if (parts_ == 1) return;
  // Many parts go with few elements, which then need more than a thread each.
  const auto lanes = static_cast<int32_t>(std::bit_floor(clamp<uint32_t>(parts_ / 16, 1, 32)));
  sums::AddParameters parameters{
      .parts = static_cast<const float*>(target(result, arguments.workspace).data),
      .elements = elements_,
      .count = parts_,
      .lanes = lanes,
      .to = result_};
  parameters.to.data = result;
  launch(kernels.add_parts, utility_blocks(*kernels.device, elements_ * lanes), arguments.stream,
         &parameters);
}

}  // namespace fulmen::gpu
