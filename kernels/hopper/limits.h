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
// wraps at 2^64. A map cannot start ahead of its tensor instead: a load faults if nothing is there.
constexpr int32_t kPackedRows = 1 << 30;
constexpr uint64_t kPackedWrapBytes = uint64_t{1} << 34;

// A batch with lengths has the same map, whose fourth axis must also reach the entry. So its stride
// divides both the row stride and the batch stride, and these are the quotients.
struct EntrySteps {
  int32_t row;
  int32_t entry;
};

// Those of the maps that a kernel's parameters start with, in their order.
struct MapSteps {
  EntrySteps of[6];
};

}  // namespace fulmen::hopper
