// Arithmetic whose rounding matters, and the 16-bit types.
#pragma once

#include "common/element.h"

namespace fulmen::ptx {

FULMEN_INLINE float infinity() { return __uint_as_float(0x7f800000U); }

// Within 2 ulp. Gives exactly 1 at 0 and 0 at -inf; results below 2^-126 become 0.
FULMEN_INLINE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FULMEN_INLINE float log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FULMEN_INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FULMEN_INLINE float square_root(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// From -pi to pi, these two are within 2^-20.
FULMEN_INLINE float sin(float x) {
  asm("sin.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FULMEN_INLINE float cos(float x) {
  asm("cos.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A product that is rounded, and never fused with the sum that follows it.
FULMEN_INLINE float rounded_product(float a, float b) { return __fmul_rn(a, b); }

// The high word of a product, from the fp64 unit. The low word of 2^52 + x is x, and the addend
// leaves 2^52 + x * constant / 2^32 to be rounded down.
FULMEN_INLINE uint32_t high_word_by_fp64(uint32_t constant, uint32_t x) {
  const double biased = __hiloint2double(0x43300000, static_cast<int>(x));
  return __double2loint(__fma_rz(biased, constant * 0x1p-32, 0x1p52 - constant * 0x1p20));
}

// Rounds to nearest even. The instruction takes the high half first.
template <Element kElement>
FULMEN_INLINE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (kElement == Element::kBfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Replaces the negative values of a pair by 0, and keeps a NaN.
template <Element kElement>
FULMEN_INLINE uint32_t positive_part(uint32_t pair) {
  if constexpr (kElement == Element::kBfloat16) {
    asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0));
  } else {
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0));
  }
  return pair;
}

// Rounds to nearest even, and saturates at 448. `a` goes to the lowest byte.
FULMEN_INLINE uint32_t pack_e4m3(float a, float b, float c, float d) {
  uint32_t four;
  asm("{ .reg .b16 low, high;\n"
      "  cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "  mov.b32 %0, {low, high}; }"
      : "=r"(four)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}

// Byte n of the result is the byte of `x` that hex digit n of `selector` names, or 0 if that is 4.
FULMEN_INLINE uint32_t select_bytes(uint32_t x, uint32_t selector) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(x) : "r"(selector));
  return x;
}

// Each half of the result is all ones or all zeros, as the top bit of that byte of its source is.
FULMEN_INLINE uint32_t spread_top_bits(uint32_t low, uint32_t high, int byte) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(0xcc88 + 0x1111 * byte));
  return low;
}

// The two low bytes as a pair of fp16.
FULMEN_INLINE uint32_t widen_e4m3(uint32_t two) {
  uint32_t pair;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<uint16_t>(two)));
#else
  // With its fields in fp16's places, a code is 2^-8 of its value. Only NaN carries when 1 is
  // added, and the carry fills the exponent.
  const uint32_t codes = select_bytes(two, 0x1404);
  const uint32_t sizes = codes & 0x7f007f00U;
  pair = (codes ^ sizes) | (sizes | ((sizes + 0x01000100U) & 0x80008000U)) >> 1;
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00U));
#endif
  return pair;
}

template <Element kElement>
FULMEN_INLINE float2 unpack(uint32_t pair) {
  if constexpr (kElement == Element::kBfloat16) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
  } else {
    float2 x;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;\n"
        "  cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(x.x), "=f"(x.y)
        : "r"(pair));
    return x;
  }
}

}  // namespace fulmen::ptx
