// The products of mma.cuh for fp32, on the CUDA cores. Tensor cores would round the operands to ten
// bits. Results keep the tensor cores' layout, so all other code is the same for both.
#pragma once

#include "portable/mma.cuh"

namespace fulmen::portable {

template <int kRows, int kColumns>
using FloatTile = Tile<Element::kFloat32, kRows, kColumns>;

template <int kKeys, int kQueries>
struct alignas(128) ScoreTile<Element::kFloat32, kKeys, kQueries> {
  using Band = Accumulator<kQueries>;

  float registers[kKeys / kBandRows][Band::kSize][32];

  FULMEN_INLINE void write(int band, const Band& values) {
    UNROLLED
    for (int i = 0; i < Band::kSize; ++i) registers[band][i][ptx::lane()] = values.x[i];
  }

  FULMEN_INLINE Band read(int band) const {
    Band values;
    UNROLLED
    for (int i = 0; i < Band::kSize; ++i) values.x[i] = registers[band][i][ptx::lane()];
    return values;
  }

  FULMEN_INLINE float at(int key, int query) const {
    return registers[key / kBandRows][query / 8 * 4 + key / 8 % 2 * 2 + query % 2]
                    [key % 8 * 4 + query % 8 / 2];
  }
};

template <int kBands, int kRowsA, int kRowsB, int kDepth>
FULMEN_INLINE void add_product_with_transpose(Accumulator<kRowsB> (&result)[kBands],
                                              const FloatTile<kRowsA, kDepth>& a, int first_row,
                                              const FloatTile<kRowsB, kDepth>& b) {
  ROLLED
  for (int chunk = 0; chunk < kDepth / 4; ++chunk) {
    typename FloatTile<kRowsA, kDepth>::Chunk left[2 * kBands];
    UNROLLED
    for (int i = 0; i < 2 * kBands; ++i) left[i] = a.at(first_row + row_in_warp(i), chunk);
    UNROLLED
    for (int n = 0; n < kRowsB / 4; ++n) {
      const auto right = b.at(n / 2 * 8 + 2 * (ptx::lane() % 4) + n % 2, chunk);
      UNROLLED
      for (int i = 0; i < 2 * kBands; ++i) {
        // Summing each four apart halves the rounding error of a long row.
        float sum = ptx::rounded_product(left[i].x[0], right.x[0]);
        UNROLLED
        for (int j = 1; j < 4; ++j) sum = fmaf(left[i].x[j], right.x[j], sum);
        result[i / 2].at(i % 2, n) += sum;
      }
    }
  }
}

// Adds to each of the thread's rows a combination of kTerms rows of B, from `first_column` on. The
// terms are summed apart first, which keeps the error of a long sum down.
template <int kTerms, int kBands, int kColumns, int kRowsB, int kColumnsB>
FULMEN_INLINE void add_combination(Accumulator<kColumns> (&result)[kBands],
                                   const float (&factors)[kTerms][2 * kBands],
                                   const FloatTile<kRowsB, kColumnsB>& b, const auto& row_of_term,
                                   int first_column) {
  const int lane = opaque_lane();
  UNROLLED
  for (int group = 0; group < kColumns / 8; ++group) {
    const int chunk = first_column / 4 + 2 * group + lane / 2 % 2;
    float2 sums[2 * kBands] = {};
    UNROLLED
    for (int term = 0; term < kTerms; ++term) {
      const float2 pair =
          *reinterpret_cast<const float2*>(&b.at(row_of_term(term), chunk).x[lane % 2 * 2]);
      UNROLLED
      for (int i = 0; i < 2 * kBands; ++i) {
        sums[i] = {fmaf(factors[term][i], pair.x, sums[i].x),
                   fmaf(factors[term][i], pair.y, sums[i].y)};
      }
    }
    UNROLLED
    for (int i = 0; i < 2 * kBands; ++i) {
      result[i / 2].at(i % 2, 2 * group) += sums[i].x;
      result[i / 2].at(i % 2, 2 * group + 1) += sums[i].y;
    }
  }
}

// The four lanes of a quad each hold a quarter of its rows of A, and pass them round.
template <int kBands, int kDepth, int kColumns>
FULMEN_INLINE void add_product(Accumulator<kColumns> (&result)[kBands],
                               const Accumulator<kDepth> (&a)[kBands],
                               const FloatTile<kDepth, kColumns>& b) {
  ROLLED
  for (int other = 0; other < 4; ++other) {
    float factors[kDepth / 4][2 * kBands];
    UNROLLED
    for (int n = 0; n < kDepth / 4; ++n) {
      UNROLLED
      for (int i = 0; i < 2 * kBands; ++i) {
        factors[n][i] = ptx::exchange(a[i / 2].x[n / 2 * 4 + i % 2 * 2 + n % 2], other);
      }
    }
    const int first = 2 * (ptx::lane() % 4 ^ other);
    add_combination(
        result, factors, b, [&](int n) { return n / 2 * 8 + first + n % 2; }, 0);
  }
}

template <int kBands, int kColumns, int kDepth, int kQueries, int kColumnsB>
FULMEN_INLINE void add_transpose_product(Accumulator<kColumns> (&result)[kBands],
                                         const ScoreTile<Element::kFloat32, kDepth, kQueries>& a,
                                         int first_query, const FloatTile<kDepth, kColumnsB>& b,
                                         int first_column) {
  ROLLED
  for (int first_key = 0; first_key < kDepth; first_key += 8) {
    float factors[8][2 * kBands];
    UNROLLED
    for (int n = 0; n < 8; ++n) {
      UNROLLED
      for (int i = 0; i < 2 * kBands; ++i) {
        factors[n][i] = a.at(first_key + n, first_query + row_in_warp(i));
      }
    }
    add_combination(
        result, factors, b, [&](int n) { return first_key + n; }, first_column);
  }
}

}  // namespace fulmen::portable
