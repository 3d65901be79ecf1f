// The product of bf16 pairs on AMX.
#pragma once

#include "cpu/simd/amx.hpp"
#include "cpu/simd/product.hpp"

namespace fulmen::cpu::FULMEN_ISA {

// A block of c is two tiles each way. The other four hold two of a and two of b.
enum TileRegister { kTopLeft, kTopRight, kBottomLeft, kBottomRight, kTop, kBottom, kLeft, kRight };

// The block of c that starts at (row, column).
template <bool kHasBottom, bool kHasRight>
FULMEN_INLINE void multiply_tile_block(const Product& product, int32_t row, int32_t column) {
  TileUnit unit;
  const Matrix a = product.a.from(row, 0);
  const Matrix b = product.b.from(0, column);
  const Matrix c = product.c.from(row, column);
  const auto for_each_tile = [&](const auto& use) {
    use.template operator()<kTopLeft>(c);
    if constexpr (kHasRight) use.template operator()<kTopRight>(c.from(0, kLanes));
    if constexpr (kHasBottom) use.template operator()<kBottomLeft>(c.from(kTileRows, 0));
    if constexpr (kHasBottom && kHasRight) {
      use.template operator()<kBottomRight>(c.from(kTileRows, kLanes));
    }
  };
  if (product.accumulate) {
    for_each_tile([&]<int kTile>(Matrix place) { unit.load<kTile>(place); });
  } else {
    for_each_tile([&]<int kTile>(Matrix /*place*/) { unit.zero<kTile>(); });
  }
  for (int32_t t = 0, depth = product.depth; t < depth; t += kLanes) {
    unit.stream<kTop>(a.from(0, t));
    unit.load<kLeft>(b.from(t, 0));
    unit.multiply<kTopLeft, kTop, kLeft>();
    if constexpr (kHasRight) {
      unit.load<kRight>(b.from(t, kLanes));
      unit.multiply<kTopRight, kTop, kRight>();
    }
    if constexpr (kHasBottom) {
      unit.stream<kBottom>(a.from(kTileRows, t));
      unit.multiply<kBottomLeft, kBottom, kLeft>();
      if constexpr (kHasRight) unit.multiply<kBottomRight, kBottom, kRight>();
    }
  }
  for_each_tile([&]<int kTile>(Matrix place) { unit.store<kTile>(place); });
}

template <bool kHasRight>
FULMEN_INLINE void multiply_tile_panel(const Product& product, int32_t column) {
  int32_t row = 0;
  for (; row + kTileRows < product.rows; row += 2 * kTileRows) {
    multiply_tile_block<true, kHasRight>(product, row, column);
  }
  if (row < product.rows) multiply_tile_block<false, kHasRight>(product, row, column);
}

FULMEN_INLINE void shrink_columns(const Product& product) {
  for (int32_t column = 0; column < product.columns; column += kLanes) {
    const Floats shrink = read(product.shrink + column);
    if (sum_of_lanes(shrink == 1 ? Floats{} : splat(1.0F))[0] == 0) continue;
    for (int32_t row = 0; row < product.rows; ++row) {
      float* c = product.c.row(row) + column;
      write(c, read(c) * shrink);
    }
  }
}

inline void multiply_tiles(const Product& whole) {
  const Product product = whole;
  if (product.shrink != nullptr) shrink_columns(product);
  int32_t column = 0;
  for (; column + kLanes < product.columns; column += 2 * kLanes) {
    multiply_tile_panel<true>(product, column);
  }
  if (column < product.columns) multiply_tile_panel<false>(product, column);
}

}  // namespace fulmen::cpu::FULMEN_ISA
