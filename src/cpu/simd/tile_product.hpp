// The product of bf16 pairs on AMX.
#pragma once

#include "cpu/simd/amx.hpp"
#include "cpu/simd/product.hpp"

namespace fulmen::cpu::FULMEN_ISA {

// A block of c is two tiles each way. The other four hold two of a and two of b.
enum TileRegister { kTopLeft, kTopRight, kBottomLeft, kBottomRight, kTop, kBottom, kLeft, kRight };
constexpr int32_t kBlockHeight = 2 * kTileRows;

template <int kTile>
FULMEN_INLINE Matrix part_of_block(Matrix c, int32_t row) {
  return c.from(row + kTile / 2 * kTileRows, kTile % 2 == 0 ? 0 : kLanes);
}

// Stores the top or the bottom of the block that starts at `row`.
template <int kLeftTile, bool kHasRight>
FULMEN_INLINE void store_tiles(Matrix c, int32_t row) {
  TileUnit unit;
  unit.store<kLeftTile>(part_of_block<kLeftTile>(c, row));
  if constexpr (kHasRight) unit.store<kLeftTile + 1>(part_of_block<kLeftTile + 1>(c, row));
}

// Sums the block that starts at `row`, and leaves it in the registers. Each tile of the block above
// is stored only when its register is needed, so that the stores run beside products.
template <bool kHasBottom, bool kHasRight>
FULMEN_INLINE void multiply_tile_block(const Product& product, Matrix b, Matrix c, int32_t row) {
  TileUnit unit;
  const Matrix a = product.a.from(row, 0);
  const auto step = [&]<bool kIsFirst>(int32_t t) {
    const auto add = [&]<int kTile, int kA, int kB>() {
      if constexpr (kIsFirst) {
        if (row > 0) unit.store<kTile>(part_of_block<kTile>(c, row - kBlockHeight));
        product.accumulate ? unit.load<kTile>(part_of_block<kTile>(c, row)) : unit.zero<kTile>();
      }
      unit.multiply<kTile, kA, kB>();
    };
    unit.stream<kTop>(a.from(0, t));
    unit.load<kLeft>(b.from(t, 0));
    add.template operator()<kTopLeft, kTop, kLeft>();
    if constexpr (kHasRight) {
      unit.load<kRight>(b.from(t, kLanes));
      add.template operator()<kTopRight, kTop, kRight>();
    }
    if constexpr (kHasBottom) {
      unit.stream<kBottom>(a.from(kTileRows, t));
      add.template operator()<kBottomLeft, kBottom, kLeft>();
      if constexpr (kHasRight) add.template operator()<kBottomRight, kBottom, kRight>();
    }
  };
  step.template operator()<true>(0);
  for (int32_t t = kLanes; t < product.depth; t += kLanes) step.template operator()<false>(t);
}

template <bool kHasRight>
FULMEN_INLINE void multiply_tile_panel(const Product& product, int32_t column) {
  const Matrix b = product.b.from(0, column);
  const Matrix c = product.c.from(0, column);
  int32_t row = 0;
  for (; row + kTileRows < product.rows; row += kBlockHeight) {
    multiply_tile_block<true, kHasRight>(product, b, c, row);
  }
  if (row < product.rows) {
    multiply_tile_block<false, kHasRight>(product, b, c, row);
    store_tiles<kTopLeft, kHasRight>(c, row);
  } else if (row > 0) {
    store_tiles<kTopLeft, kHasRight>(c, row - kBlockHeight);
  }
  if (row > 0) store_tiles<kBottomLeft, kHasRight>(c, row - kBlockHeight);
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

__attribute__((flatten)) inline void multiply_tiles(const Product& whole) {
  const Product product = whole;
  if (product.accumulate && product.shrink != nullptr) shrink_columns(product);
  int32_t column = 0;
  for (; column + kLanes < product.columns; column += 2 * kLanes) {
    multiply_tile_panel<true>(product, column);
  }
  if (column < product.columns) multiply_tile_panel<false>(product, column);
}

}  // namespace fulmen::cpu::FULMEN_ISA
