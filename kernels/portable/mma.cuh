// A warp's matrix products of 16-bit elements, on the tensor cores. fma.cuh has the same for fp32.
//
// A result is a stack of bands of 16 rows. Each fragment of the right operand is read from shared
// memory once and serves every band, and those reads are what limits the kernels.
#pragma once

#include "portable/tile.cuh"
#include "ptx/mma_sync.cuh"

namespace fulmen::portable {

// P or dS with keys as rows, each register stored as the warp that computed it holds it. That makes
// every register one contiguous 8 x 8 matrix.
template <Element kElement, int kKeys, int kQueries>
struct alignas(128) ScoreTile {
  using Band = Operand<kQueries>;

  uint32_t registers[kKeys / kBandRows][Band::kSize][32];

  FULMEN_INLINE void write(int band, const Band& values) {
    const int lane = opaque_lane();
    UNROLLED
    for (int i = 0; i < Band::kSize; ++i) registers[band][i][lane] = values.x[i];
  }

  FULMEN_INLINE Accumulator<kQueries> read(int band) const {
    const uint32_t address = ptx::shared_address(registers[band]) + opaque_lane() * 16;
    Band narrow;
    Accumulator<kQueries> wide;
    UNROLLED
    for (int i = 0; i < Band::kSize; ++i) {
      if (i % 4 == 0) ptx::load_matrices<false>(&narrow.x[i], address + i * 128);
      const float2 pair = ptx::unpack<kElement>(narrow.x[i]);
      wide.x[2 * i] = pair.x;
      wide.x[2 * i + 1] = pair.y;
    }
    return wide;
  }
};

// An accumulator as the left operand of a product.
template <Element kElement, int kColumns>
FULMEN_INLINE auto to_operand(const Accumulator<kColumns>& band) {
  if constexpr (kElement == Element::kFloat32) {
    return band;
  } else {
    return narrow<kElement>(band);
  }
}

// result += A B, where B is stored in `b` from `first_column` on or, if kByRows, B^T is.
// left(x, band, step) gives the four registers of A for a step of 16.
template <int kDepth, bool kByRows, int kBands, int kColumns, Element kElement, int kRowsB,
          int kColumnsB>
FULMEN_INLINE void multiply(Accumulator<kColumns> (&result)[kBands], const auto& left,
                            const Tile<kElement, kRowsB, kColumnsB>& b, int first_column = 0) {
  const int lane = opaque_lane();
  const uint32_t start = kByRows ? b.address(lane % 8 + lane / 16 * 8, lane / 8 % 2)
                                 : b.address(lane % 16, first_column / 8 + lane / 16);
  UNROLLED
  for (int step = 0; step < kDepth / 16; ++step) {
    uint32_t a[kBands][4];
    UNROLLED
    for (int band = 0; band < kBands; ++band) left(a[band], band, step);
    UNROLLED
    for (int group = 0; group < kColumns / 16; ++group) {
      uint32_t right[4];
      ptx::load_matrices<!kByRows>(right, kByRows ? b.moved(start, 16 * group, 2 * step)
                                                  : b.moved(start, 16 * step, 2 * group));
      UNROLLED
      for (int i = 0; i < 2 * kBands; ++i) {
        ptx::mma_sync<kElement>(&result[i / 2].x[8 * group + i % 2 * 4], a[i / 2],
                                &right[i % 2 * 2]);
      }
    }
  }
}

// result += A B^T, for the rows of A from `first_row` on.
template <int kBands, Element kElement, int kRowsA, int kRowsB, int kDepth>
FULMEN_INLINE void add_product_with_transpose(Accumulator<kRowsB> (&result)[kBands],
                                              const Tile<kElement, kRowsA, kDepth>& a,
                                              int first_row,
                                              const Tile<kElement, kRowsB, kDepth>& b) {
  using TileA = Tile<kElement, kRowsA, kDepth>;
  const int lane = opaque_lane();
  const uint32_t start = a.address(first_row + lane % 16, lane / 16);
  const auto left = [start](uint32_t* x, int band, int step) {
    ptx::load_matrices<false>(x, TileA::moved(start, kBandRows * band, 2 * step));
  };
  multiply<kDepth, true>(result, left, b);
}

// result += A B
template <int kBands, Element kElement, int kDepth, int kColumns>
FULMEN_INLINE void add_product(Accumulator<kColumns> (&result)[kBands],
                               const Operand<kDepth> (&a)[kBands],
                               const Tile<kElement, kDepth, kColumns>& b) {
  const auto left = [&](uint32_t* x, int band, int step) {
    UNROLLED
    for (int i = 0; i < 4; ++i) x[i] = a[band].x[4 * step + i];
  };
  multiply<kDepth, false>(result, left, b);
}

// result += A^T B, for the columns of A from `first_query` on and of B from `first_column` on. That
// is a multiple of the result's width, which is a power of two.
template <int kBands, int kColumns, Element kElement, int kDepth, int kQueries, int kColumnsB>
FULMEN_INLINE void add_transpose_product(Accumulator<kColumns> (&result)[kBands],
                                         const ScoreTile<kElement, kDepth, kQueries>& a,
                                         int first_query,
                                         const Tile<kElement, kDepth, kColumnsB>& b,
                                         int first_column) {
  const int lane = opaque_lane();
  // Transposing a block of four matrices also swaps the two off its diagonal.
  const int matrix = lane / 8 % 2 * 2 + lane / 16;
  const uint32_t start =
      ptx::shared_address(&a.registers[0][first_query / 4 + matrix][lane % 8 * 4]);
  const auto left = [start](uint32_t* x, int band, int step) {
    ptx::load_matrices<true>(x, start + (step * kQueries / 4 + 4 * band) * 128);
  };
  multiply<kDepth, false>(result, left, b, first_column);
}

}  // namespace fulmen::portable
