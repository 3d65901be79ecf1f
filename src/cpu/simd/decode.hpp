// The products of a few queries, as in decoding. Memory sets their pace, so they read k and v where
// they lie, once, and ask for the coming rows as they go.
#pragma once

#include "cpu/simd/copy.hpp"

namespace fulmen::cpu::FULMEN_ISA {

// Calls use(x, key, d) for each square of kLanes keys and elements, with a key's elements in each
// vector of x. No row may be null.
template <class Type, class Use>
FULMEN_INLINE void for_each_square(const Rows& rows, const Rows& next, const Use& use) {
  constexpr int32_t kRowsAhead = 2 * kLanes;
  constexpr int64_t kElementBytes = sizeof(typename Type::Element);
  const int32_t count = rows.count;
  const int32_t dim = rows.dim;
  int32_t ahead = kRowsAhead;
  int32_t owed = 0;
  // Asking for one line of each row, all at once, overlaps the walks of the page tables.
  for (int32_t i = 0; i < next.count; ++i) prefetch(next.starts[i], 1);
  for (int32_t key = 0; key < count; key += kLanes) {
    const int32_t contiguous = key + kLanes <= count ? contiguous_part(rows) : 0;
    std::byte* const* starts = rows.starts + key;
    for (int32_t d = 0; d < dim; d += kLanes) {
      // Whole rows at the pace of the reading, since memory serves a row's lines best together.
      for (owed += kLanes * kLanes; owed > 0; owed -= round_up(dim, kLanes), ++ahead) {
        const Rows& from = ahead < count ? rows : next;
        const int32_t row = ahead < count ? ahead : ahead - count;
        if (row >= from.count) break;
        prefetch(from.starts[row], contiguous_part(from) * kElementBytes);
      }
      Floats x[kLanes];
      if (d < contiguous) {
        FULMEN_UNROLLED
        for (int i = 0; i < kLanes; ++i) x[i] = read_contiguous<Type>(starts[i], d);
      } else {
        float square[kLanes][kLanes];
        for (int i = 0; i < kLanes; ++i) write(square[i], gather<Type>(rows, key + i, d));
        FULMEN_UNROLLED
        for (int i = 0; i < kLanes; ++i) x[i] = read(square[i]);
      }
      use(x, key, d);
    }
  }
}

// sum + factors[0] * x[0] + factors[1] * x[1] + ..., in that order.
FULMEN_INLINE Floats add_terms(Floats sum, const float* factors, const Floats (&x)[kLanes]) {
  FULMEN_UNROLLED
  for (int t = 0; t < kLanes; ++t) sum = multiply_add(splat(factors[t]), x[t], sum);
  return sum;
}

inline void dot_keys(Matrix q, int32_t queries, const Rows& k, const Rows& next, Matrix dots) {
  with_type(k.dtype, [=, &k, &next]<class Type>(Type) {
    for_each_square<Type>(k, next, [=](Floats(&x)[kLanes], int32_t key, int32_t d) {
      transpose_square(x);
      for (int32_t query = 0; query < queries; ++query) {
        float* sum = dots.row(query) + key;
        write(sum, add_terms(d == 0 ? Floats{} : read(sum), q.row(query) + d, x));
      }
    });
  });
}

inline void add_values(Matrix p, int32_t queries, const Rows& v, const Rows& next, Matrix o) {
  with_type(v.dtype, [=, &v, &next]<class Type>(Type) {
    for_each_square<Type>(v, next, [=](const Floats(&x)[kLanes], int32_t key, int32_t d) {
      for (int32_t query = 0; query < queries; ++query) {
        float* sum = o.row(query) + d;
        write(sum, read(sum) + add_terms(Floats{}, p.row(query) + key, x));
      }
    });
  });
}

}  // namespace fulmen::cpu::FULMEN_ISA
