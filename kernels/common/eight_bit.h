// The values of 8-bit floats. Every one of them is exact in bf16.
#pragma once

#include "common/base.h"

namespace fulmen {

// In the order of fulmen_dtype.
enum class EightBit { kE4m3, kE5m2, kHiFloat8 };

namespace eight_bit {

constexpr uint32_t kInfinityBits = 0x7f80;
constexpr uint32_t kNanBits = 0x7fc0;

// The bf16 of 2^exponent * (1 + fraction / 2^digits).
FULMEN_INLINE constexpr uint32_t normal(int exponent, uint32_t fraction, int digits) {
  return static_cast<uint32_t>(exponent + 127) << 7 | fraction << (7 - digits);
}

// A magnitude in IEEE's form: a biased exponent, which is 0 for subnormals, then up to 3 digits.
FULMEN_INLINE constexpr uint32_t biased(uint32_t size, int digits, int bias) {
  const int exponent = static_cast<int>(size >> digits);
  if (exponent > 0) return normal(exponent - bias, size - (exponent << digits), digits);
  if (size == 0) return 0;
  const int top = size >= 4 ? 2 : static_cast<int>(size / 2);
  return normal(1 - bias - digits + top, size - (1U << top), top);
}

// A prefix gives the width of the exponent, which is a sign and then a magnitude whose leading 1 is
// left out. The digits take the rest.
FULMEN_INLINE constexpr uint32_t tapered(uint32_t size) {
  if (size == 0) return 0;
  if (size < 0x08) return normal(static_cast<int>(size) - 23, 0, 0);
  if (size < 0x10) return normal(0, size & 7, 3);
  const int width = static_cast<int>(size >> 5);  // Of the magnitude, as it is stored.
  const int digits = width == 0 ? 3 : 4 - width;
  const int magnitude = 1 << width | (static_cast<int>(size >> digits) & ((1 << width) - 1));
  const bool negative = (size >> (digits + width) & 1) != 0;
  return normal(negative ? -magnitude : magnitude, size & ((1U << digits) - 1), digits);
}

// The inverses take the bits of a positive fp32 that is no larger than the largest finite value.
FULMEN_INLINE constexpr uint32_t nearest_biased(uint32_t size, int digits, int bias) {
  const int exponent = static_cast<int>(size >> 23) - 127 + bias;
  const int shift = 23 - digits + greater(1 - exponent, 0);
  if (shift > 24) return 0;
  const uint32_t whole = (size & 0x7fffff) | 0x800000;
  const uint32_t rounded = (whole + (1U << (shift - 1)) - 1 + (whole >> shift & 1)) >> shift;
  return (static_cast<uint32_t>(greater(exponent - 1, 0)) << digits) + rounded;
}

FULMEN_INLINE constexpr uint32_t nearest_tapered(uint32_t size) {
  const auto exponent_of = [](uint32_t bits) { return static_cast<int>(bits >> 23) - 127; };
  const auto width_of = [](int exponent) {
    const int magnitude = greater(exponent, -exponent);
    return magnitude >= 16 ? 4 : magnitude >= 8 ? 3 : magnitude >= 4 ? 2 : magnitude / 2;
  };
  if (exponent_of(size) < -23) return 0;
  const int dropped = 23 - lesser(4 - width_of(exponent_of(size)), 3);
  const uint32_t rounded = (size + (1U << (dropped - 1))) >> dropped << dropped;
  const int exponent = exponent_of(rounded);
  const int width = width_of(exponent);
  if (width == 4) return greater(exponent + 23, 1);
  const int digits = lesser(4 - width, 3);
  const uint32_t fraction = (rounded & 0x7fffff) >> (23 - digits);
  if (exponent == 0) return 0x08 | fraction;
  const int stored = (exponent < 0 ? -exponent : exponent - (1 << width)) << digits;
  return greater(width << 5, 0x10) | stored | fraction;
}

}  // namespace eight_bit

// The bits of the bf16 that equals `code`, which is below 256. Shifted left by 16, they are fp32.
FULMEN_INLINE constexpr uint32_t bf16_bits_of(EightBit type, uint32_t code) {
  const uint32_t sign = (code & 0x80) << 8;
  const uint32_t size = code & 0x7f;
  if (type == EightBit::kE4m3) {
    return size == 0x7f ? eight_bit::kNanBits : sign | eight_bit::biased(size, 3, 7);
  }
  if (type == EightBit::kE5m2) {
    if (size > 0x7c) return eight_bit::kNanBits;
    return sign | (size == 0x7c ? eight_bit::kInfinityBits : eight_bit::biased(size, 2, 15));
  }
  if (code == 0x80) return eight_bit::kNanBits;
  return sign | (size == 0x6f ? eight_bit::kInfinityBits : eight_bit::tapered(size));
}

// The code nearest to the fp32 with these bits. Ties go to even or, in HiFloat8, away from zero.
// What is too large, infinity included, becomes the largest finite value.
FULMEN_INLINE constexpr uint32_t code_of(EightBit type, uint32_t bits) {
  const uint32_t sign = bits >> 24 & 0x80;
  const uint32_t size = bits & 0x7fffffff;
  if (size > 0x7f800000) return type == EightBit::kHiFloat8 ? 0x80 : 0x7f;
  const auto up_to = [&](uint32_t code) { return lesser(size, bf16_bits_of(type, code) << 16); };
  if (type == EightBit::kE4m3) return sign | eight_bit::nearest_biased(up_to(0x7e), 3, 7);
  if (type == EightBit::kE5m2) return sign | eight_bit::nearest_biased(up_to(0x7b), 2, 15);
  const uint32_t code = eight_bit::nearest_tapered(up_to(0x6e));
  return code == 0 ? 0 : sign | code;
}

}  // namespace fulmen
