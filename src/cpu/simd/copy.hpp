// Moves tiles between the caller's tensors, of any type and strides, and fp32 scratch.
#pragma once

#include "common/eight_bit.h"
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

// The top byte of an fp16.
struct E5m2 {
  using Element = uint8_t;
  using Vector = Bytes;
  static FULMEN_INLINE Floats decode(Vector x) {
    return from_fp16(__builtin_convertvector(x, Halves) << 8);
  }
};

// Put in the fields of an fp16, a code is 256 times too small, subnormal or not.
struct E4m3 {
  using Element = uint8_t;
  using Vector = Bytes;
  static FULMEN_INLINE Floats decode(Vector x) {
    const Halves code = __builtin_convertvector(x, Halves);
    const Halves size = code & 0x7f;
    const Halves half = (code ^ size) << 8 | size << 7;
    return from_fp16(size == 0x7f ? Halves{} + 0x7e00 : half) * 256.0F;
  }
};

struct HiFloat8Table {
  constexpr HiFloat8Table() {
    for (uint32_t code = 0; code < 256; ++code) {
      bits[code] = bf16_bits_of(EightBit::kHiFloat8, code) << 16;
    }
  }
  uint32_t bits[256]{};
};

struct HiFloat8 {
  using Element = uint8_t;
  using Vector = Bytes;
  static constexpr HiFloat8Table kTable{};
  static FULMEN_INLINE Floats decode(Vector x) {
    Words bits{};
    FULMEN_UNROLLED
    for (int lane = 0; lane < kLanes; ++lane) bits[lane] = kTable.bits[x[lane]];
    return bits_as<Floats>(bits);
  }
};

// Calls body(Type{}) with the one of the three that `dtype` names.
template <class Body>
FULMEN_INLINE auto with_type(int32_t dtype, const Body& body) {
  if (dtype == FULMEN_FLOAT16) return body(Fp16{});
  if (dtype == FULMEN_BFLOAT16) return body(Bf16{});
  return body(Fp32{});
}

// The leading elements of each row that can move a vector at a time.
FULMEN_INLINE int32_t contiguous_part(const Rows& rows) {
  return rows.stride == 1 ? rows.dim / kLanes * kLanes : 0;
}

// Elements d and on of row i, `offset` bytes further on. What lies outside the rows reads as zero.
template <class Type>
__attribute__((noinline)) Floats gather(const Rows& rows, int32_t i, int32_t d,
                                        int64_t offset = 0) {
  using Element = typename Type::Element;
  if (i >= rows.count || rows.starts[i] == nullptr) return Floats{};
  const auto* row = reinterpret_cast<const Element*>(rows.starts[i] + offset);
  if (rows.stride == 1 && rows.dim - d < kLanes) {
    const Floats last = read_first(row + d, (rows.dim - d) * sizeof(Element));
    return Type::decode(read<typename Type::Vector>(&last));
  }
  Element elements[kLanes] = {};
  for (int32_t lane = 0; lane < lesser(kLanes, rows.dim - d); ++lane) {
    elements[lane] = row[(d + lane) * rows.stride];
  }
  return Type::decode(read<typename Type::Vector>(elements));
}

template <class Type>
FULMEN_INLINE Floats read_contiguous(const std::byte* row, int32_t d) {
  return Type::decode(read<typename Type::Vector>(row + d * sizeof(typename Type::Element)));
}

template <class Type, bool kAdd>
bool load_as(const Rows& from, Matrix to) {
  constexpr int32_t kRowsAhead = 4;
  const Rows rows = from;
  const int32_t contiguous = contiguous_part(rows);
  Words not_finite{};
  float scale = 1;
  const auto put = [&](float* place, Floats x) {
    if constexpr (sizeof(typename Type::Element) == 1) x *= scale;
    not_finite |= bits_as<Words>(x * 0.0F);
    write(place, kAdd ? read(place) + x : x);
  };
  for (int32_t i = 0; i < rows.count; ++i) {
    if (i + kRowsAhead < rows.count && rows.starts[i + kRowsAhead] != nullptr) {
      prefetch<1>(rows.starts[i + kRowsAhead], contiguous * sizeof(typename Type::Element));
    }
    const std::byte* row = rows.starts[i];
    float* target = to.row(i);
    if constexpr (sizeof(typename Type::Element) == 1) scale = rows.scales[i];
    int32_t d = 0;
    if (row != nullptr) {
      for (; d < contiguous; d += kLanes) put(target + d, read_contiguous<Type>(row, d));
    }
    for (; d < rows.dim; d += kLanes) put(target + d, gather<Type>(from, i, d));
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
    const float inverse = divisors != nullptr ? 1 / divisors[i] : 1;
    const auto get = [&](int32_t d) {
      const Floats x = read(from.row(i) + d);
      if (divisors == nullptr) return Type::encode(x);
      // Dividing is slow. In 16 bits, the inverse's error moves only results that are near a tie.
      return Type::encode(sizeof(Element) == sizeof(float) ? x / divisors[i] : x * inverse);
    };
    int32_t d = 0;
    for (; d < contiguous; d += kLanes) write(row + d, get(d));
    if (d < rows.dim && rows.stride == 1) {
      Floats last{};
      write(&last, get(d));
      write_first(row + d, (rows.dim - d) * sizeof(Element), last);
      continue;
    }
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
  if (from.dtype == FULMEN_FLOAT8_E4M3) return load_as<E4m3, false>(from, to);
  if (from.dtype == FULMEN_FLOAT8_E5M2) return load_as<E5m2, false>(from, to);
  if (from.dtype == FULMEN_HIFLOAT8) return load_as<HiFloat8, false>(from, to);
  return with_type(from.dtype, [&]<class Type>(Type) { return load_as<Type, false>(from, to); });
}

inline void add(const Rows& from, Matrix to) { load_as<Fp32, true>(from, to); }

inline void store(Matrix from, const float* divisors, const Rows& to) {
  with_type(to.dtype, [&]<class Type>(Type) { store_as<Type>(from, divisors, to); });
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
