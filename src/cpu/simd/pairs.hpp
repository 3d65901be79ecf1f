// Packs the factors of products in bf16.
#pragma once

#include "cpu/simd/product.hpp"

namespace fulmen::cpu::FULMEN_ISA {

static_assert(2 * kLanes == kPairedRun);

// pair_along(a, b) rounds the lanes of a and then of b to bf16, so neighbours share a word.
// pair_across(a, b) gives each word the same lane of both.
// pair_halves<0 or 1>(a, b) pairs the first or the second bf16 of each word of a with that of b.
#ifdef FULMEN_CPU_AVX512BF16

FULMEN_INLINE Floats pair_along(Floats a, Floats b) {
  return bits_as<Floats>(_mm512_cvtne2ps_pbh(b, a));
}
FULMEN_INLINE Floats pair_across(Floats a, Floats b) {
  const Ints order = count_from(0) | count_from(kLanes) << 16;
  return bits_as<Floats>(
      _mm512_permutexvar_epi16(bits_as<__m512i>(order), bits_as<__m512i>(pair_along(a, b))));
}
template <int kWhich>
FULMEN_INLINE Floats pair_halves(Words a, Words b) {
  const auto swapped = bits_as<__m512i>(count_from(0) * 0x04040404 + 0x01000302);
  const auto kept = bits_as<__m512i>(kWhich == 0 ? a : b);
  const auto moved = bits_as<__m512i>(kWhich == 0 ? b : a);
  constexpr __mmask64 kFirstHalves = 0x3333333333333333;
  return bits_as<Floats>(
      _mm512_mask_shuffle_epi8(kept, kWhich == 0 ? ~kFirstHalves : kFirstHalves, moved, swapped));
}

#else

FULMEN_INLINE Floats pair_along(Floats a, Floats b) {
  const Halves both[2] = {to_bf16(a), to_bf16(b)};
  return read(both);
}
FULMEN_INLINE Floats pair_across(Floats a, Floats b) {
  return bits_as<Floats>(widen(to_bf16(a)) | widen(to_bf16(b)) << 16);
}
template <int kWhich>
FULMEN_INLINE Floats pair_halves(Words a, Words b) {
  return bits_as<Floats>(kWhich == 0 ? (a & 0xffffU) | b << 16 : a >> 16 | (b & 0xffff0000U));
}

#endif

using Shorts = uint16_t __attribute__((vector_size(sizeof(Floats))));
constexpr uint16_t kBf16Exponent = 0x7f80;

// The first (0) or second bf16 of each word.
FULMEN_INLINE Floats half_of(Floats pairs, int32_t which) {
  return bits_as<Floats>(bits_as<Words>(pairs) >> 16 * which << 16);
}

inline void load_pairs(const Rows& from, Matrix to) {
  constexpr int32_t kRowsAhead = 8;
  const Rows rows = from;
  const int64_t bytes = rows.dim * int64_t{sizeof(uint16_t)};
  for (int32_t i = 0; i < rows.count; ++i) {
    if (i + kRowsAhead < rows.count && rows.starts[i + kRowsAhead] != nullptr) {
      prefetch<1>(rows.starts[i + kRowsAhead], bytes);
    }
    const auto* row = reinterpret_cast<const uint16_t*>(rows.starts[i]);
    for (int32_t d = 0; d < rows.dim; d += kPairedRun) {
      Floats x{};
      if (row != nullptr) {
        x = d + kPairedRun <= rows.dim ? read(row + d)
                                       : read_first(row + d, (rows.dim - d) * sizeof *row);
      }
      write(to.row(i) + d / 2, x);
    }
  }
}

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

// Fills the last run of `terms` paired rows with zeros.
FULMEN_INLINE void pad_run(Matrix pairs, int32_t terms, int32_t columns) {
  for (int32_t word = ceil_div(terms, 2); word % kLanes != 0; ++word) {
    for (int32_t column = 0; column < columns; column += kLanes) {
      write(pairs.row(word) + column, Floats{});
    }
  }
}

inline void pair_rows(Matrix from, int32_t rows, int32_t columns, Matrix to) {
  for (int32_t row = 0; row < rows; row += 2) {
    for (int32_t column = 0; column < columns; column += kLanes) {
      const Floats second = row + 1 < rows ? read(from.row(row + 1) + column) : Floats{};
      write(to.row(row / 2) + column, pair_across(read(from.row(row) + column), second));
    }
  }
  pad_run(to, rows, columns);
}

template <int kHalf>
constexpr int interleaved(int lane) {
  return kHalf * kLanes / 2 + lane / 2 + lane % 2 * kLanes;
}

// One run of rows and of columns. get(row) gives a row's part.
template <class Get>
FULMEN_INLINE void pair_square(const Get& get, Matrix to) {
  FULMEN_UNROLLED
  for (int i = 0; i < kLanes; ++i) {
    const Words a = get(2 * i);
    const Words b = get(2 * i + 1);
    const Floats even = pair_halves<0>(a, b);
    const Floats odd = pair_halves<1>(a, b);
    write(to.row(i), shuffle<interleaved<0>>(even, odd, EveryLane{}));
    write(to.row(i) + kLanes, shuffle<interleaved<1>>(even, odd, EveryLane{}));
  }
}

// The same, transposed, for its even (0) or odd columns.
template <int kWhich, class Get>
FULMEN_INLINE void pair_transposed(const Get& get, Matrix to) {
  Floats x[kLanes];
  FULMEN_UNROLLED
  for (int i = 0; i < kLanes; ++i) x[i] = pair_halves<kWhich>(get(2 * i), get(2 * i + 1));
  transpose_square(x);
  FULMEN_UNROLLED
  for (int i = 0; i < kLanes; ++i) write(to.row(2 * i + kWhich), x[i]);
}

FULMEN_INLINE bool are_finite(Matrix rows, int32_t count, int32_t words) {
  Shorts largest{};
  for (int32_t i = 0; i < count; ++i) {
    for (int32_t word = 0; word < words; word += kLanes) {
      const Shorts exponents = read<Shorts>(rows.row(i) + word) & kBf16Exponent;
      largest = exponents > largest ? exponents : largest;
    }
  }
  const Floats pairs = bits_as<Floats>(largest);
  return max_of_lanes(at_least(half_of(pairs, 0), half_of(pairs, 1)))[0] < kInfinity;
}

inline bool pair_values(Matrix from, Span rows, int32_t columns, bool transpose, Matrix to) {
  const int32_t first = rows.begin / kPairedRun * kPairedRun;
  const bool is_finite = are_finite(from, rows.size(), ceil_div(columns, 2));
  for (int32_t top = first; top < rows.end; top += kPairedRun) {
    for (int32_t column = 0; column < columns; column += kPairedRun) {
      Matrix square = from.from(top - rows.begin, column / 2);
      Shorts cleaned[kPairedRun];
      if (!is_finite || !rows.covers({top, top + kPairedRun})) {
        for (int32_t i = 0; i < kPairedRun; ++i) {
          const Shorts x = rows.contains(top + i) ? read<Shorts>(square.row(i)) : Shorts{};
          cleaned[i] = (x & kBf16Exponent) == kBf16Exponent ? Shorts{} : x;
        }
        square = {reinterpret_cast<float*>(cleaned), kLanes};
      }
      const auto get = [&](int row) { return read<Words>(square.row(row)); };
      if (transpose) {
        pair_transposed<0>(get, to.from(column, (top - first) / 2));
        pair_transposed<1>(get, to.from(column, (top - first) / 2));
      } else {
        pair_square(get, to.from((top - first) / 2, column));
      }
    }
  }
  return is_finite;
}

inline void add_non_finite(const Product& product, int32_t first) {
  const auto element = [](const float* row, int32_t i) {
    return half_of(bits_as<Floats>(splat(read<int32_t>(row + i / 2))), i % 2);
  };
  const bool is_left = product.transpose_a;
  for (int32_t row = 0; row < product.rows; ++row) {
    for (int32_t column = 0; column < product.columns; column += kLanes) {
      Floats sum = read(product.c.row(row) + column);
      for (int32_t t = 0; t < product.depth; ++t) {
        const int32_t term = first + t;
        const Floats value = is_left ? element(product.a.row(t), row)
                                     : from_bf16(read<Halves>(product.b.row(t) + column / 2));
        const Floats weight = is_left ? half_of(read(product.b.row(term / 2) + column), term % 2)
                                      : element(product.a.row(row), term);
        const Floats with = value * 0.0F == 0 ? sum : multiply_add(value, weight, sum);
        sum = product.only != nullptr ? select_term(product, row, column, t, with, sum) : with;
      }
      write(product.c.row(row) + column, sum);
    }
  }
}

}  // namespace fulmen::cpu::FULMEN_ISA
