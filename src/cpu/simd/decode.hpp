// The products of a few queries, as in decoding. Memory sets their pace, so they read k and v where
// they lie, once, and ask for the coming rows as they go.
#pragma once

#include "cpu/simd/copy.hpp"

namespace fulmen::cpu::FULMEN_ISA {

// Asks for rows at the pace at which they are read. Memory is fastest when a few pages are each
// read in order, all at once, so the way to ask depends on how much of a token the heads cover.
template <class Type>
class Scout {
 public:
  FULMEN_INLINE Scout(const Stream& stream, const Stream& next)
      : stream_(stream), next_(next), turn_(stream.heads == 1 ? stream.rows.count : kLanes) {
    // The keys of a square then lie in different pages, and the hardware follows each by itself.
    constexpr int64_t kHalfPage = 2048;
    if (stream.heads > 1 && stream.heads * row_bytes(stream) > kHalfPage) turn_ = 2 * kWindow;
  }

  FULMEN_INLINE void advance(int32_t elements) {
    const int32_t count = stream_.rows.count;
    for (owed_ += elements; owed_ > 0 && turn_ < count + kWindow;
         owed_ -= round_up(stream_.rows.dim, kLanes)) {
      const Stream& from = turn_ < count ? stream_ : next_;
      int32_t row = turn_ < count ? turn_ : turn_ - count;
      // The rows of one head come from each quarter of the next window by turns.
      if (from.heads == 1) row = row % 4 * (kWindow / 4) + row / 4;
      if (row < from.rows.count)
        prefetch(from.rows.starts[row] + head_ * from.head_bytes, row_bytes(from));
      if (++head_ < from.heads) continue;
      head_ = 0;
      ++turn_;
    }
  }

 private:
  static FULMEN_INLINE int64_t row_bytes(const Stream& stream) {
    return contiguous_part(stream.rows) * int64_t{sizeof(typename Type::Element)};
  }

  const Stream& stream_;
  const Stream& next_;
  int32_t turn_;  // Counts the rows of this stream, and then those of the next.
  int32_t head_ = 0;
  int32_t owed_ = 0;
};

// Calls use(x, queries, key, d) for each square of kLanes keys and elements of each head, with a
// key's elements in each vector of x. No row may be null.
template <class Type, class Use>
FULMEN_INLINE void for_each_square(const Stream& stream, const Stream& next, const Use& use) {
  const Rows rows = stream.rows;
  Scout<Type> scout(stream, next);
  for (int32_t key = 0; key < rows.count; key += kLanes) {
    const int32_t contiguous = key + kLanes <= rows.count ? contiguous_part(rows) : 0;
    std::byte* const* starts = rows.starts + key;
    for (int32_t head = 0; head < stream.heads; ++head) {
      const int64_t offset = head * stream.head_bytes;
      const Span queries{head * stream.queries, (head + 1) * stream.queries};
      for (int32_t d = 0; d < rows.dim; d += kLanes) {
        scout.advance(kLanes * kLanes);
        Floats x[kLanes];
        if (d < contiguous) {
          FULMEN_UNROLLED
          for (int i = 0; i < kLanes; ++i) x[i] = read_contiguous<Type>(starts[i] + offset, d);
        } else {
          float square[kLanes][kLanes];
          for (int i = 0; i < kLanes; ++i)
            write(square[i], gather<Type>(stream.rows, key + i, d, offset));
          FULMEN_UNROLLED
          for (int i = 0; i < kLanes; ++i) x[i] = read(square[i]);
        }
        use(x, queries, key, d);
      }
    }
  }
}

// sum + factors[0] * x[0] + factors[1] * x[1] + ..., in that order.
FULMEN_INLINE Floats add_terms(Floats sum, const float* factors, const Floats (&x)[kLanes]) {
  FULMEN_UNROLLED
  for (int t = 0; t < kLanes; ++t) sum = multiply_add(splat(factors[t]), x[t], sum);
  return sum;
}

inline void dot_keys(Matrix q, const Stream& k, const Stream& next, Matrix dots) {
  with_type(k.rows.dtype, [=, &k, &next]<class Type>(Type) {
    for_each_square<Type>(k, next, [=](Floats(&x)[kLanes], Span queries, int32_t key, int32_t d) {
      transpose_square(x);
      for (int32_t query = queries.begin; query < queries.end; ++query) {
        float* sum = dots.row(query) + key;
        write(sum, add_terms(d == 0 ? Floats{} : read(sum), q.row(query) + d, x));
      }
    });
  });
}

inline void add_values(Matrix p, const Stream& v, const Stream& next, Matrix o) {
  with_type(v.rows.dtype, [=, &v, &next]<class Type>(Type) {
    for_each_square<Type>(v, next,
                          [=](const Floats(&x)[kLanes], Span queries, int32_t key, int32_t d) {
                            for (int32_t query = queries.begin; query < queries.end; ++query) {
                              float* sum = o.row(query) + d;
                              write(sum, read(sum) + add_terms(Floats{}, p.row(query) + key, x));
                            }
                          });
  });
}

}  // namespace fulmen::cpu::FULMEN_ISA
