// Facts about Hopper that the host and the kernels both rely on.
#pragma once

#include "common/base.h"

namespace fulmen::hopper {

constexpr int kSharedBytes = 227 * 1024;  // Of one block.
constexpr int kGroupThreads = 128;
constexpr int kGroupRows = 64;  // Of one wgmma.
constexpr int kWarpRows = 16;
constexpr int kSlabColumns = 64;

// TMA clips a box to the tensor, but a packed sequence needs it clipped to its own end. So the map
// of a packed tensor has kPackedRows rows, of which a sequence takes the last `length`. A fourth
// axis, with the row stride, moves them to the sequence's end. A fifth takes the kPackedRows rows
// off again: its stride is 2^34 - the row stride and its coordinate kPackedRows, and the product
// wraps at 2^64. A batch with lengths needs the fifth axis for its entries, so its map has only an
// entry's rows, and starts that many rows ahead of the tensor.
constexpr int32_t kPackedRows = 1 << 30;
constexpr uint64_t kPackedWrapBytes = uint64_t{1} << 34;

}  // namespace fulmen::hopper
