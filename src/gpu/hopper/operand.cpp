#include "gpu/hopper/operand.hpp"

#include <algorithm>
#include <cstdint>

#include "gpu/device.hpp"
#include "hopper/limits.h"

namespace fulmen::hopper {
namespace {

constexpr int64_t kVectorElements = 8;
constexpr int64_t kElementBytes = 2;
constexpr uint64_t kStrideLimitBytes = uint64_t{1} << 40;  // Of a tensor map.

bool can_use_in_place(const fulmen_layout& layout, bool packed) {
  const auto is_usable = [&](Axis axis) {
    const uint64_t limit = packed && axis == kToken ? kPackedWrapBytes : kStrideLimitBytes;
    const int64_t stride = layout.strides[axis];
    return stride >= 0 && stride % kVectorElements == 0 &&
           static_cast<uint64_t>(stride) < limit / kElementBytes;
  };
  return layout.unaligned == 0 && layout.strides[kDim] == 1 &&
         layout.shape[kDim] % kVectorElements == 0 &&
         std::ranges::all_of(std::array{kBatch, kToken, kHead}, is_usable);
}

bool is_empty(const fulmen_layout& layout) {
  return std::ranges::find(layout.shape, 0) != std::end(layout.shape);
}

}  // namespace

Operand::Operand(const fulmen_layout& layout, bool packed, WorkspaceLayout& workspace)
    : layout_(layout), packed_(packed) {
  if (is_empty(layout) || can_use_in_place(layout, packed)) return;
  copy_offset_ = workspace.reserve({layout.shape[kBatch], layout.shape[kToken], layout.shape[kHead],
                                    round_up(layout.shape[kDim], kVectorElements), kElementBytes});
}

Rows Operand::callers(const void* data) const {
  // The kernels write only to those operands that the caller passed as writable.
  return {static_cast<uint16_t*>(const_cast<void*>(data)),
          layout_.strides[kBatch],
          layout_.strides[kToken],
          layout_.strides[kHead],
          layout_.strides[kDim],
          static_cast<int32_t>(layout_.shape[kDim])};
}

Rows Operand::kernels(const void* data, void* workspace) const {
  if (!copy_offset_) return callers(data);
  // Heads go before tokens, which keeps the token stride within a packed map's limit.
  const int64_t dim = round_up(layout_.shape[kDim], kVectorElements);
  const int64_t head_stride = layout_.shape[kToken] * dim;
  return {.data = reinterpret_cast<uint16_t*>(static_cast<char*>(workspace) + *copy_offset_),
          .batch_stride = layout_.shape[kHead] * head_stride,
          .token_stride = dim,
          .head_stride = head_stride,
          .dim_stride = 1,
          .dim = static_cast<int32_t>(dim)};
}

TensorMap Operand::map(const void* data, void* workspace, int box_rows) const {
  const Rows rows = kernels(data, workspace);
  const auto extent = [&](Axis axis) { return static_cast<uint64_t>(layout_.shape[axis]); };
  const auto bytes = [](int64_t stride) { return static_cast<uint64_t>(stride * kElementBytes); };
  const uint64_t token_bytes = bytes(rows.token_stride);
  gpu::TensorMapShape shape{
      .data = rows.data,
      .rank = 4,
      .extents = {static_cast<uint64_t>(rows.dim), extent(kToken), extent(kHead), extent(kBatch)},
      .stride_bytes = {token_bytes, bytes(rows.head_stride), bytes(rows.batch_stride)},
      .box = {kSlabColumns, static_cast<uint32_t>(box_rows), 1, 1, 1}};
  if (packed_) {
    shape.rank = 5;
    shape.extents[1] = kPackedRows;
    shape.extents[3] = shape.extents[4] = uint64_t{kPackedRows} + 1;
    shape.stride_bytes[2] = token_bytes;
    shape.stride_bytes[3] = kPackedWrapBytes - token_bytes;
  }
  return gpu::encode_tensor_map(shape);
}

CopyParameters Operand::copy(const Rows& from, const Rows& to) const {
  const auto extent = [&](Axis axis) { return static_cast<int32_t>(layout_.shape[axis]); };
  return {from, to, extent(kBatch), extent(kToken), extent(kHead)};
}

}  // namespace fulmen::hopper
