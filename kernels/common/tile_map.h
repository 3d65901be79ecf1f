// Which parts of the scores the mask forms hide, in cells of 64 x 64 that start at their sequence's
// first query and key. It knows nothing of the band. It may err towards "partly visible", and
// whatever it holds, a kernel stays inside its tensors.
#pragma once

#include "common/mask_forms.h"

namespace fulmen {

constexpr int32_t kCell = 64;

FULMEN_INLINE constexpr Span cells_of(Span positions) {
  return positions.empty() ? Span{0, 0}
                           : Span{positions.begin / kCell, ceil_div(positions.end, kCell)};
}

// One bit for each cell, in lines of `pitch` words. The cells along a line count from the start of
// the sequence. Lines are tile slots, as in geometry.h. Bits and lines that stand for no cell may
// hold anything.
struct CellPlane {
  uint32_t* data;
  int64_t batch_stride;  // 0 where no form differs along the axis, and so the next.
  int64_t head_stride;
  int32_t pitch;

  // `extent` is the sequence's queries or keys, whichever the lines go by.
  FULMEN_INLINE uint32_t* line(bool packed, const Head& head, const Extent& extent,
                               int32_t cell) const {
    const int32_t first = packed ? first_slot(extent.start, head.sequence, kCell) : 0;
    return data + extent.batch * batch_stride + head.index * head_stride +
           int64_t{first + cell} * pitch;
  }
};

struct TileMap {
  CellPlane any;         // A line for each cell of queries. Set unless all its scores are hidden.
  CellPlane all;         // Likewise. Set only if no score that exists is hidden.
  CellPlane any_by_key;  // The transpose of `any`.
};

}  // namespace fulmen
