// The product of bf16 pairs on AMX.
#pragma once

#include "cpu/simd/amx.hpp"
#include "cpu/simd/product.hpp"

namespace fulmen::cpu::FULMEN_ISA {

// A block of c is two tiles each way. The other four hold two of a and two of b.
enum TileRegister { kTopLeft, kTopRight, kBottomLeft, kBottomRight, kTop, kBottom, kLeft, kRight };

FULMEN_INLINE TileShapes shapes_for(int32_t rows) {
  TileShapes shapes;
  for (int tile = 0; tile < kTiles; ++tile) {
    const bool is_top = tile == kTopLeft || tile == kTopRight || tile == kTop;
    const int32_t own = tile >= kLeft ? kLanes : is_top ? rows : rows - kTileRows;
    shapes.rows[tile] = static_cast<uint8_t>(clamp(own, 0, kTileRows));
    shapes.row_bytes[tile] = own > 0 ? sizeof(Floats) : 0;
  }
  return shapes;
}

// The block of c that starts at (row, column), into `sums`.
template <bool kHasBottom, bool kHasRight>
FULMEN_INLINE void sum_tiles(TileUnit& unit, const Product& product, int32_t row, int32_t column,
                             Matrix sums) {
  unit.zero<kTopLeft>();
  if constexpr (kHasRight) unit.zero<kTopRight>();
  if constexpr (kHasBottom) unit.zero<kBottomLeft>();
  if constexpr (kHasBottom && kHasRight) unit.zero<kBottomRight>();
  const Matrix a = product.a.from(row, 0);
  const Matrix b = product.b.from(0, column);
  for (int32_t t = 0, depth = product.depth; t < depth; t += kLanes) {
    unit.load<kTop>(a.from(0, t));
    unit.load<kLeft>(b.from(t, 0));
    unit.multiply<kTopLeft, kTop, kLeft>();
    if constexpr (kHasRight) {
      unit.load<kRight>(b.from(t, kLanes));
      unit.multiply<kTopRight, kTop, kRight>();
    }
    if constexpr (kHasBottom) {
      unit.load<kBottom>(a.from(kTileRows, t));
      unit.multiply<kBottomLeft, kBottom, kLeft>();
      if constexpr (kHasRight) unit.multiply<kBottomRight, kBottom, kRight>();
    }
  }
  unit.store<kTopLeft>(sums);
  if constexpr (kHasRight) unit.store<kTopRight>(sums.from(0, kLanes));
  if constexpr (kHasBottom) unit.store<kBottomLeft>(sums.from(kTileRows, 0));
  if constexpr (kHasBottom && kHasRight) unit.store<kBottomRight>(sums.from(kTileRows, kLanes));
}

template <bool kHasBottom, int kVectors>
FULMEN_INLINE void multiply_tile_block(TileUnit& unit, const Product& product, Span rows,
                                       int32_t column) {
  // A cache line for every two products of tiles.
  look_ahead(product.lookahead, int64_t{product.depth} / kLanes * kVectors * kLineBytes);
  Floats sums[2 * kTileRows][1][kVectors];
  sum_tiles<kHasBottom, kVectors == 2>(
      unit, product, rows.begin, column,
      product.accumulate ? Matrix{reinterpret_cast<float*>(sums), int64_t{kVectors} * kLanes}
                         : product.c.from(rows.begin, column));
  if (!product.accumulate) return;
  const Product local = product;
  for (int32_t i = 0; i < rows.size(); ++i) finish_block(local, rows.begin + i, column, sums[i]);
}

// These rows of c, in blocks of `height`. The tiles are released at the end, since the thread may
// run other users of AMX between products.
template <bool kHasBottom>
void multiply_tile_rows(const Product& product, Span rows, int32_t height) {
  TileUnit unit(shapes_for(height));
  for (int32_t row = rows.begin; row < rows.end; row += height) {
    int32_t column = 0;
    for (; column + kLanes < product.columns; column += 2 * kLanes) {
      multiply_tile_block<kHasBottom, 2>(unit, product, {row, row + height}, column);
    }
    if (column < product.columns) {
      multiply_tile_block<kHasBottom, 1>(unit, product, {row, row + height}, column);
    }
  }
}

inline void multiply_tiles(const Product& product) {
  constexpr int32_t kHeight = 2 * kTileRows;
  const Span rest{product.rows / kHeight * kHeight, product.rows};
  if (rest.begin > 0) multiply_tile_rows<true>(product, {0, rest.begin}, kHeight);
  if (rest.size() > kTileRows) {
    multiply_tile_rows<true>(product, rest, rest.size());
  } else if (!rest.empty()) {
    multiply_tile_rows<false>(product, rest, rest.size());
  }
}

}  // namespace fulmen::cpu::FULMEN_ISA
