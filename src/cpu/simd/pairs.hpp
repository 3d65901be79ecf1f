// Packs the factors of products in bf16.
#pragma once

#include "cpu/simd/product.hpp"

namespace fulmen::cpu::FULMEN_ISA {

static_assert(2 * kLanes == kPairedRun);

// pair_along(a, b) rounds the lanes of a and then of b to bf16, so neighbours share a word.
// pair_across(a, b) gives each word the same lane of both.
// irregular_lanes(x) has a bit for each lane that is infinite, NaN or subnormal.
#ifdef FULMEN_CPU_AVX512BF16

FULMEN_INLINE Floats pair_along(Floats a, Floats b) {
  return bits_as<Floats>(_mm512_cvtne2ps_pbh(b, a));
}
FULMEN_INLINE Floats pair_across(Floats a, Floats b) {
  const Ints order = count_from(0) | count_from(kLanes) << 16;
  return bits_as<Floats>(
      _mm512_permutexvar_epi16(bits_as<__m512i>(order), bits_as<__m512i>(pair_along(a, b))));
}
FULMEN_INLINE uint32_t irregular_lanes(Floats x) { return _mm512_fpclass_ps_mask(x, 0xb9); }

#else

FULMEN_INLINE Floats pair_along(Floats a, Floats b) {
  const Halves both[2] = {to_bf16(a), to_bf16(b)};
  return read(both);
}
FULMEN_INLINE Floats pair_across(Floats a, Floats b) {
  return bits_as<Floats>(widen(to_bf16(a)) | widen(to_bf16(b)) << 16);
}
FULMEN_INLINE uint32_t irregular_lanes(Floats x) {
  const Words size = bits_as<Words>(x) & ~kSignBit;
  const Ints bits = ((size >= 0x7f800000U) | (size - 1 < 0x007fffffU)) & 1 << count_from(0);
  int32_t lanes = 0;
  for (int lane = 0; lane < kLanes; ++lane) lanes |= bits[lane];
  return lanes;
}

#endif

inline void pair_columns(Matrix from, int32_t rows, Span columns, Matrix to) {
  const int32_t first = columns.begin / kPairedRun * kPairedRun;
  const bool is_whole = columns.begin == first && columns.end % kPairedRun == 0;
  const auto read_part = [&](const float* row, int32_t column) {
    if (column + kLanes <= columns.begin || column >= columns.end) return Floats{};
    return select_visible(count_from(column), splat(columns.begin), splat(columns.end),
                          read(row + (column - columns.begin)), Floats{});
  };
  for (int32_t i = 0; i < rows; ++i) {
    const float* row = from.row(i);
    float* pairs = to.row(i);
    if (is_whole) {
      for (const float* end = row + columns.size(); row < end; row += kPairedRun, pairs += kLanes) {
        write(pairs, pair_along(read(row), read(row + kLanes)));
      }
      continue;
    }
    for (int32_t column = first; column < columns.end; column += kPairedRun, pairs += kLanes) {
      write(pairs, pair_along(read_part(row, column), read_part(row, column + kLanes)));
    }
  }
}

// Calls use(x, word, column) for each square of pairs of rows, with each element x as clean(x).
template <class Clean, class Use>
FULMEN_INLINE void for_each_paired_square(Matrix from, Span rows, int32_t columns,
                                          const Clean& clean, const Use& use) {
  const int32_t first = rows.begin / kPairedRun * kPairedRun;
  for (int32_t top = first; top < rows.end; top += kPairedRun) {
    for (int32_t column = 0; column < columns; column += kLanes) {
      const auto square = [&](const auto& get) {
        Floats x[kLanes];
        FULMEN_UNROLLED
        for (int i = 0; i < kLanes; ++i) x[i] = pair_across(get(top + 2 * i), get(top + 2 * i + 1));
        use(x, (top - first) / 2, column);
      };
      const auto get = [&](int32_t row) {
        return clean(read(from.row(row - rows.begin) + column));
      };
      if (rows.covers({top, top + kPairedRun})) {
        square(get);
      } else {
        square([&](int32_t row) { return rows.contains(row) ? get(row) : Floats{}; });
      }
    }
  }
}

FULMEN_INLINE void write_square(const Floats (&x)[kLanes], Matrix to) {
  FULMEN_UNROLLED
  for (int i = 0; i < kLanes; ++i) write(to.row(i), x[i]);
}

inline void pair_weights(Matrix from, Span rows, int32_t columns, Matrix to) {
  for_each_paired_square(
      from, rows, columns, [](Floats x) { return x; },
      [&](const Floats(&x)[kLanes], int32_t word, int32_t column) {
        write_square(x, to.from(word, column));
      });
}

inline bool pair_values(Matrix from, Span rows, int32_t columns, bool transpose, Matrix to) {
  uint32_t irregular = 0;
  for_each_paired_square(
      from, rows, columns,
      [&](Floats x) {
        irregular |= irregular_lanes(x);
        return select_bits(irregular_lanes(x), Floats{}, x);
      },
      [&](Floats(&x)[kLanes], int32_t word, int32_t column) {
        if (transpose) transpose_square(x);
        write_square(x, transpose ? to.from(column, word) : to.from(word, column));
      });
  return irregular == 0;
}

inline void add_irregular(const Product& product) {
  for (int32_t row = 0; row < product.rows; ++row) {
    for (int32_t column = 0; column < product.columns; column += kLanes) {
      Floats sum = read(product.c.row(row) + column);
      for (int32_t t = 0; t < product.depth; ++t) {
        const Floats a = splat(product.transpose_a ? product.a.row(t)[row] : product.a.row(row)[t]);
        const Floats b = read(product.b.row(t) + column);
        const uint32_t lanes = irregular_lanes(product.transpose_a ? a : b);
        if (lanes == 0) continue;
        const Floats with = select_bits(lanes, multiply_add(a, b, sum), sum);
        sum = product.only != nullptr ? select_term(product, row, column, t, with, sum) : with;
      }
      write(product.c.row(row) + column, sum);
    }
  }
}

constexpr PairKernels make_pair_table(void (*multiply_pairs)(const Product&)) {
  return {.pair_columns = pair_columns,
          .pair_weights = pair_weights,
          .pair_values = pair_values,
          .multiply = multiply_pairs,
          .add_irregular = add_irregular};
}

}  // namespace fulmen::cpu::FULMEN_ISA
