// The matrix product, where nearly all the time goes.
#pragma once

#include "cpu/kernels.hpp"
#include "cpu/simd/vector.hpp"

namespace fulmen::cpu::FULMEN_ISA {

template <int kRows, int kVectors>
FULMEN_INLINE void finish_block(const Product& product, int32_t row, int32_t column,
                                const Floats (&sums)[kRows][kVectors]) {
  const int64_t pitch = product.c.pitch;
  float* c = product.c.row(row) + column;
  if (!product.accumulate) {
    FULMEN_UNROLLED
    for (int i = 0; i < kRows; ++i, c += pitch) {
      FULMEN_UNROLLED
      for (int64_t j = 0; j < kVectors; ++j) write(c + j * kLanes, sums[i][j]);
    }
    return;
  }
  Floats shrink[kVectors];
  FULMEN_UNROLLED
  for (int64_t j = 0; j < kVectors; ++j) {
    shrink[j] =
        product.shrink != nullptr ? read(product.shrink + column + j * kLanes) : splat(1.0F);
  }
  FULMEN_UNROLLED
  for (int i = 0; i < kRows; ++i, c += pitch) {
    FULMEN_UNROLLED
    for (int64_t j = 0; j < kVectors; ++j) {
      write(c + j * kLanes, multiply_add(read(c + j * kLanes), shrink[j], sums[i][j]));
    }
  }
}

// Asks for at least this many bytes, in whole rows, if there are any left.
FULMEN_INLINE void look_ahead(Lookahead* lookahead, int64_t bytes) {
  if (lookahead == nullptr) return;
  const Lookahead::Row* row = lookahead->next;
  for (; bytes > 0 && row != lookahead->end; ++row) {
    prefetch(row->start, row->bytes);
    bytes -= row->bytes;
  }
  lookahead->next = row;
}

// How a product takes a word of a, and multiplies it with a vector of b.
struct FloatTerms {
  static FULMEN_INLINE Floats spread(const float* a) { return splat(*a); }
  static FULMEN_INLINE Floats add(Floats a, Floats b, Floats sum) {
    return multiply_add(a, b, sum);
  }
};

// The kRows x kVectors block of c that starts at (row, column), summed in registers.
template <class Kind, bool kTransposeA, int kRows, int kVectors>
FULMEN_INLINE void multiply_block(const Product& product, int32_t row, int32_t column) {
  const int64_t a_row = kTransposeA ? 1 : product.a.pitch;
  const int64_t a_step = kTransposeA ? product.a.pitch : 1;
  const int64_t b_step = product.b.pitch;
  const float* a = product.a.data + row * a_row;
  const float* b = product.b.data + column;

  Floats sums[kRows][kVectors];
  FULMEN_UNROLLED
  for (int i = 0; i < kRows; ++i) {
    FULMEN_UNROLLED
    for (int64_t j = 0; j < kVectors; ++j) sums[i][j] = Floats{};
  }
#pragma GCC unroll 2
  for (int32_t steps = product.depth; steps > 0; --steps) {
    Floats panel_row[kVectors];
    FULMEN_UNROLLED
    for (int64_t j = 0; j < kVectors; ++j) panel_row[j] = read(b + j * kLanes);
    FULMEN_UNROLLED
    for (int i = 0; i < kRows; ++i) {
      const Floats factor = Kind::spread(a + i * a_row);
      FULMEN_UNROLLED
      for (int64_t j = 0; j < kVectors; ++j)
        sums[i][j] = Kind::add(factor, panel_row[j], sums[i][j]);
    }
    a += a_step;
    b += b_step;
  }
  finish_block(product, row, column, sums);
}

// A narrow panel takes more rows at once, to keep as many sums in flight, up to the eight that the
// address registers allow.
constexpr int block_rows(int vectors) { return lesser(kBlockRows * kPanelVectors / vectors, 8); }

// One panel of c from `row` down. The panel of b stays in the first-level cache while a streams by.
template <class Kind, bool kTransposeA, int kVectors, int kRows = block_rows(kVectors)>
__attribute__((noinline)) void multiply_panel(const Product& product, int32_t row, int32_t column) {
  // A cache line for every 128 multiply-adds is enough for a tile of 128 rows on the widest
  // vectors.
  const int64_t bytes_ahead = int64_t{product.depth} * kRows * kVectors * kLineBytes / 128;
  for (; row + kRows <= product.rows; row += kRows) {
    look_ahead(product.lookahead, bytes_ahead);
    multiply_block<Kind, kTransposeA, kRows, kVectors>(product, row, column);
  }
  if constexpr (kRows > 1) {
    constexpr int kFewer = kRows > 4 ? 4 : kRows / 2;
    if (row < product.rows)
      multiply_panel<Kind, kTransposeA, kVectors, kFewer>(product, row, column);
  }
}

template <class Kind, bool kTransposeA, int kVectors = kPanelVectors>
FULMEN_INLINE void multiply_panel_of(int32_t vectors, const Product& product, int32_t column) {
  if (vectors < kVectors) {
    if constexpr (kVectors > 1) {
      multiply_panel_of<Kind, kTransposeA, kVectors - 1>(vectors, product, column);
    }
  } else {
    multiply_panel<Kind, kTransposeA, kVectors>(product, 0, column);
  }
}

template <class Kind, bool kTransposeA>
void multiply_panels(const Product& product) {
  for (int32_t column = 0; column < product.columns;) {
    const int32_t vectors = next_panel((product.columns - column) / kLanes, kPanelVectors);
    multiply_panel_of<Kind, kTransposeA>(vectors, product, column);
    column += vectors * kLanes;
  }
}

// `with` in the lanes of c[row][column...] whose term t is of a visible pair, `without` in the
// rest.
FULMEN_INLINE Floats select_term(const Product& product, int32_t row, int32_t column, int32_t t,
                                 Floats with, Floats without) {
  const Sight& sight = *product.only;
  if (sight.bits != nullptr) {
    if (product.queries == Product::Queries::kAlongDepth) {
      return select_bits(sight.bits[t].from(sight.first_key + column), with, without);
    }
    return (sight.bits[row].from(sight.first_key + t) & 1) != 0 ? with : without;
  }
  if (product.queries == Product::Queries::kAlongColumns) {
    return select_visible(splat(sight.first_key + t), read<Ints>(sight.begin + column),
                          read<Ints>(sight.end + column), with, without);
  }
  if (product.queries == Product::Queries::kAlongDepth) {
    return select_visible(count_from(sight.first_key + column), splat(sight.begin[t]),
                          splat(sight.end[t]), with, without);
  }
  return Span{sight.begin[row], sight.end[row]}.contains(sight.first_key + t) ? with : without;
}

inline void multiply_visible(const Product& product) {
  for (int32_t row = 0; row < product.rows; ++row) {
    for (int32_t column = 0; column < product.columns; column += kLanes) {
      Floats sum{};
      for (int32_t t = 0; t < product.depth; ++t) {
        const float a = product.transpose_a ? product.a.row(t)[row] : product.a.row(row)[t];
        const Floats with = multiply_add(splat(a), read(product.b.row(t) + column), sum);
        sum = select_term(product, row, column, t, with, sum);
      }
      finish_block<1, 1>(product, row, column, {{sum}});
    }
  }
}

inline void multiply(const Product& product) {
  if (product.only != nullptr) {
    multiply_visible(product);
  } else if (product.transpose_a) {
    multiply_panels<FloatTerms, true>(product);
  } else {
    multiply_panels<FloatTerms, false>(product);
  }
}

inline void dot_rows(Matrix a, Matrix b, int32_t columns, float* dots) {
  Floats sum{};
  for (int32_t column = 0; column < columns; column += kLanes) {
    Floats x[kLanes];
    Floats y[kLanes];
    read_columns(a.data + column, a.pitch, x);
    read_columns(b.data + column, b.pitch, y);
    FULMEN_UNROLLED
    for (int t = 0; t < kLanes; ++t) sum = multiply_add(x[t], y[t], sum);
  }
  write(dots, sum);
}

}  // namespace fulmen::cpu::FULMEN_ISA
