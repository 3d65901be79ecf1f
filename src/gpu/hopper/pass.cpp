#include "gpu/hopper/pass.hpp"

#include "hopper/limits.h"

namespace fulmen::hopper {

TensorMap map_of(const Operand& operand, const void* data, void* workspace, int box_rows) {
  const Rows rows = operand.kernels(data, workspace);
  const auto extent = [&](Axis axis) {
    return static_cast<uint64_t>(operand.layout().shape[axis]);
  };
  const auto bytes = [](int64_t stride) { return static_cast<uint64_t>(stride * 2); };
  const uint64_t token_bytes = bytes(rows.token_stride);
  gpu::TensorMapShape shape{
      .data = rows.data,
      .rank = 4,
      .extents = {static_cast<uint64_t>(rows.dim), extent(kToken), extent(kHead), extent(kBatch)},
      .stride_bytes = {token_bytes, bytes(rows.head_stride), bytes(rows.batch_stride)},
      .box = {kSlabColumns, static_cast<uint32_t>(box_rows), 1, 1, 1}};
  if (operand.is_packed()) {
    shape.rank = 5;
    shape.extents[1] = kPackedRows;
    shape.extents[3] = shape.extents[4] = uint64_t{kPackedRows} + 1;
    shape.stride_bytes[2] = token_bytes;
    shape.stride_bytes[3] = kPackedWrapBytes - token_bytes;
  }
  return gpu::encode_tensor_map(shape);
}

}  // namespace fulmen::hopper
