// The parameters of the kernels that pack boolean tensors and build the tile map.
#pragma once

#include "common/cache.h"
#include "common/tile_map.h"
#include "common/utility_parameters.h"

namespace fulmen {

// What a cell holds. The flags of its parts combine by OR, and those of several masks as in both().
constexpr uint32_t kShowsSome = 1;
constexpr uint32_t kHidesSome = 2;

// The flags of each cell of a boolean tensor, which broadcast as its PackedBits do.
struct CellFlags {
  unsigned char* data;
  int64_t sequence_stride;
  int64_t head_stride;
  int32_t rows;
  int32_t columns;

  FULMEN_INLINE unsigned char& at(int32_t sequence, int32_t head, int32_t row,
                                  int32_t column) const {
    return data[sequence * sequence_stride + head * head_stride +
                int64_t{lesser(row, rows - 1)} * columns + lesser(column, columns - 1)];
  }
};

struct PackParameters {
  const unsigned char* from;
  int64_t strides[4];
  int32_t extents[4];  // 1 where the stride is 0.
  bool is_bits;        // Or else bytes.
  int64_t lowest;      // The offsets of the first and the last element in memory.
  int64_t highest;
  PackedBits to;
  CellFlags flags;  // `data` may be null.
};

// A block classifies 32 x 32 cells at a time, which are whole words of all three planes.
constexpr int32_t kSquare = 32 * kCell;

struct MapParameters {
  MaskForms forms;
  CellFlags flags;  // Of forms.bits.
  TileMap map;
  Packing queries;
  Packing keys;
  Cache cache;    // If there is one, it tells the keys, and there is no plane by key.
  int32_t batch;  // Of the map: 1 where no form differs along the axis, and so the next.
  int32_t heads;
  int32_t slots;  // Of squares of queries.
  int32_t parts;  // The blocks that share a slot's squares of keys.
};

}  // namespace fulmen
