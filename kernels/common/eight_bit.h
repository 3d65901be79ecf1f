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

}  // namespace fulmen
