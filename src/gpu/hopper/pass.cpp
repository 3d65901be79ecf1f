#include "gpu/hopper/pass.hpp"

#include <algorithm>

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

// A packed sequence's neighbours in the bias may hold anything, and the backward kernel does not
// mask the queries past its end.
bool bias_suits_tma(const Problem& p) {
  const auto suits = [](int64_t stride) {
    return stride >= 0 && stride % 8 == 0 && stride < int64_t{1} << 39;
  };
  const auto& strides = p.bias.strides;
  const int32_t dtype = gpu::element_of(p) == Element::kFloat16 ? FULMEN_FLOAT16 : FULMEN_BFLOAT16;
  return p.bias.dtype == dtype && !p.is_packed() && p.bias.unaligned == 0 && strides[3] == 1 &&
         strides[2] != 0 && std::all_of(strides, strides + 3, suits);
}

TensorMap map_of_bias(const Problem& p, const void* data, int box_rows) {
  const auto extent = [&](int axis) {
    return static_cast<uint64_t>(p.bias.strides[axis] == 0 ? 1 : p.bias.shape[axis]);
  };
  const auto bytes = [&](int axis) { return static_cast<uint64_t>(p.bias.strides[axis] * 2); };
  return gpu::encode_tensor_map({.data = const_cast<void*>(data),
                                 .rank = 4,
                                 .extents = {extent(3), extent(2), extent(1), extent(0)},
                                 .stride_bytes = {bytes(2), bytes(1), bytes(0)},
                                 .box = {kSlabColumns, static_cast<uint32_t>(box_rows), 1, 1, 1}});
}

}  // namespace fulmen::hopper
