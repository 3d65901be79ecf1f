#include "gpu/operand.hpp"

#include <algorithm>
#include <cstdint>

#include "hopper/limits.h"
#include "problem/error.hpp"
#include "problem/layout.hpp"

namespace fulmen::gpu {
namespace {

constexpr int64_t kVectorBytes = 16;
constexpr uint64_t kStrideLimitBytes = uint64_t{1} << 40;  // Of a tensor map.

int64_t vector_elements(const fulmen_layout& layout) {
  return kVectorBytes / element_bytes(layout.dtype);
}

// TMA's limits hold for both families, so that a tensor is repacked alike on every GPU.
bool can_use_in_place(const fulmen_layout& layout, bool packed) {
  const auto is_usable = [&](Axis axis) {
    const uint64_t limit = packed && axis == kToken ? hopper::kPackedWrapBytes : kStrideLimitBytes;
    const int64_t stride = layout.strides[axis];
    return stride >= 0 && stride % vector_elements(layout) == 0 &&
           static_cast<uint64_t>(stride) < limit / element_bytes(layout.dtype);
  };
  return layout.unaligned == 0 && layout.strides[kDim] == 1 &&
         layout.shape[kDim] % vector_elements(layout) == 0 &&
         std::ranges::all_of(std::array{kBatch, kToken, kHead}, is_usable);
}

}  // namespace

Operand::Operand(const char* name, const fulmen_layout& layout, bool packed,
                 WorkspaceLayout& workspace)
    : layout_(layout), packed_(packed) {
  if (!is_present(layout) || is_empty(layout) || can_use_in_place(layout, packed)) return;
  copy_offset_ = workspace.reserve({layout.shape[kBatch], layout.shape[kToken], layout.shape[kHead],
                                    round_up(layout.shape[kDim], vector_elements(layout)),
                                    element_bytes(layout.dtype)});
  const int64_t entry_bytes = layout.shape[kToken] * layout.shape[kHead] *
                              round_up(layout.shape[kDim], vector_elements(layout)) *
                              element_bytes(layout.dtype);
  if (static_cast<uint64_t>(entry_bytes) >= kStrideLimitBytes) {
    fail(FULMEN_UNSUPPORTED, name, " must be repacked, and one batch entry of its copy would take ",
         entry_bytes, " bytes, but must take less than 2^40.");
  }
}

Rows Operand::callers(const void* data) const {
  // The kernels write only to those operands that the caller passed as writable.
  return {const_cast<void*>(data), layout_.strides[kBatch],
          layout_.strides[kToken], layout_.strides[kHead],
          layout_.strides[kDim],   static_cast<int32_t>(layout_.shape[kDim])};
}

Rows Operand::kernels(const void* data, void* workspace) const {
  if (!copy_offset_) return callers(data);
  // Heads go before tokens, which keeps the token stride within a packed map's limit.
  const int64_t dim = round_up(layout_.shape[kDim], vector_elements(layout_));
  const int64_t head_stride = layout_.shape[kToken] * dim;
  return {.data = static_cast<char*>(workspace) + *copy_offset_,
          .batch_stride = layout_.shape[kHead] * head_stride,
          .token_stride = dim,
          .head_stride = head_stride,
          .dim_stride = 1,
          .dim = static_cast<int32_t>(dim)};
}

CopyParameters Operand::copy(const Rows& from, const Rows& to) const {
  const auto extent = [&](Axis axis) { return static_cast<int32_t>(layout_.shape[axis]); };
  return {from,           to,
          extent(kBatch), extent(kToken),
          extent(kHead),  static_cast<int32_t>(element_bytes(layout_.dtype))};
}

}  // namespace fulmen::gpu
