// Moves tiles between the caller's tensors, of any type and strides, and fp32 scratch.
#pragma once

#include "cpu/kernels.hpp"
#include "cpu/simd/vector.hpp"
#include "fulmen/fulmen.h"

namespace fulmen::cpu::FULMEN_ISA {

struct Fp32 {
  using Element = float;
  using Vector = Floats;
  static FULMEN_INLINE Floats decode(Vector x) { return x; }
  static FULMEN_INLINE Vector encode(Floats x) { return x; }
};

struct Fp16 {
  using Element = uint16_t;
  using Vector = Halves;
  static FULMEN_INLINE Floats decode(Vector x) { return from_fp16(x); }
  static FULMEN_INLINE Vector encode(Floats x) { return to_fp16(x); }
};

struct Bf16 {
  using Element = uint16_t;
  using Vector = Halves;
  static FULMEN_INLINE Floats decode(Vector x) { return from_bf16(x); }
  static FULMEN_INLINE Vector encode(Floats x) { return to_bf16(x); }
};

// The leading elements of each row that can move a vector at a time.
FULMEN_INLINE int32_t contiguous_part(const Rows& rows) {
  return rows.stride == 1 ? rows.dim / kLanes * kLanes : 0;
}

template <class Type, bool kAdd>
bool load_as(const Rows& from, Matrix to) {
  using Element = typename Type::Element;
  using Vector = typename Type::Vector;
  const Rows rows = from;
  const int32_t contiguous = contiguous_part(rows);
  Words not_finite{};
  const auto put = [&](float* place, Vector raw) {
    const Floats x = Type::decode(raw);
    not_finite |= bits_as<Words>(x * 0.0F);
    write(place, kAdd ? read(place) + x : x);
  };
  for (int32_t i = 0; i < rows.count; ++i) {
    const auto* row = reinterpret_cast<const Element*>(rows.starts[i]);
    float* target = to.row(i);
    int32_t d = 0;
    if (row == nullptr) {
      for (; d < rows.dim; d += kLanes) put(target + d, Vector{});
      continue;
    }
    for (; d < contiguous; d += kLanes) put(target + d, read<Vector>(row + d));
    for (; d < rows.dim; d += kLanes) {
      Element gathered[kLanes] = {};
      for (int32_t lane = 0; lane < lesser(kLanes, rows.dim - d); ++lane) {
        gathered[lane] = row[(d + lane) * rows.stride];
      }
      put(target + d, read<Vector>(gathered));
    }
  }
  // x * 0 is a zero of either sign if x is finite, and NaN if not.
  return sum_of_lanes(bits_as<Floats>(not_finite))[0] == 0;
}

template <class Type>
void store_as(Matrix from, const float* divisors, const Rows& to) {
  using Element = typename Type::Element;
  const Rows rows = to;
  const int32_t contiguous = contiguous_part(rows);
  for (int32_t i = 0; i < rows.count; ++i) {
    auto* row = reinterpret_cast<Element*>(rows.starts[i]);
    if (row == nullptr) continue;
    const auto get = [&](int32_t d) {
      const Floats x = read(from.row(i) + d);
      return Type::encode(divisors != nullptr ? x / divisors[i] : x);
    };
    int32_t d = 0;
    for (; d < contiguous; d += kLanes) write(row + d, get(d));
    for (; d < rows.dim; d += kLanes) {
      Element scattered[kLanes];
      write(scattered, get(d));
      for (int32_t lane = 0; lane < lesser(kLanes, rows.dim - d); ++lane) {
        row[(d + lane) * rows.stride] = scattered[lane];
      }
    }
  }
}

inline bool load(const Rows& from, Matrix to) {
  if (from.dtype == FULMEN_FLOAT16) return load_as<Fp16, false>(from, to);
  if (from.dtype == FULMEN_BFLOAT16) return load_as<Bf16, false>(from, to);
  return load_as<Fp32, false>(from, to);
}

inline void add(const Rows& from, Matrix to) { load_as<Fp32, true>(from, to); }

inline void store(Matrix from, const float* divisors, const Rows& to) {
  if (to.dtype == FULMEN_FLOAT16) {
    store_as<Fp16>(from, divisors, to);
  } else if (to.dtype == FULMEN_BFLOAT16) {
    store_as<Bf16>(from, divisors, to);
  } else {
    store_as<Fp32>(from, divisors, to);
  }
}

inline void transpose(Matrix from, int32_t rows, int32_t columns, Matrix to) {
  for (int32_t i = 0; i < rows; i += kLanes) {
    for (int32_t j = 0; j < columns; j += kLanes) {
      Floats x[kLanes];
      read_columns(from.row(i) + j, from.pitch, x);
      FULMEN_UNROLLED
      for (int lane = 0; lane < kLanes; ++lane) write(to.row(j + lane) + i, x[lane]);
    }
  }
}

}  // namespace fulmen::cpu::FULMEN_ISA
