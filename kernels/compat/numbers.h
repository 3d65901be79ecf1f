// Conversions in plain integers, so that a chore gives the same bits on the host and on a GPU.
#pragma once

#include "common/eight_bit.h"
#include "common/element.h"

namespace fulmen::compat {

template <class To, class From>
FULMEN_INLINE To same_bits(From from) {
  const union {
    From from;
    To to;
  } both{from};
  return both.to;
}

// The type of a tensor that a chore reads.
struct Format {
  Element element;  // Unless is_eight_bit.
  bool is_eight_bit;
  EightBit code;

  FULMEN_INLINE static float value(float x) { return x; }
  FULMEN_INLINE float value(unsigned char bits) const {
    if (code != EightBit::kE4m3) return same_bits<float>(bf16_bits_of(code, bits) << 16);
    // Among the bits of a float16, the exponent is 8 too low. This way takes no branches.
    const uint32_t size = bits & 0x7f;
    const auto half =
        static_cast<uint16_t>((bits ^ size) << 8 | (size == 0x7f ? 0x7e00 : size << 7));
    return Format{Element::kFloat16}.value(half) * 0x1p8F;
  }
  FULMEN_INLINE float value(uint16_t bits) const {
    if (element == Element::kBfloat16) return same_bits<float>(uint32_t{bits} << 16);
    const uint32_t size = bits & 0x7fff;
    const uint32_t exponent = size < 0x7c00 ? 112 << 23 : 224 << 23;  // The biases differ by 112.
    const float magnitude = size < 0x400 ? static_cast<float>(size) * 0x1p-24F
                                         : same_bits<float>((size << 13) + exponent);
    return bits == size ? magnitude : -magnitude;
  }

  FULMEN_INLINE float load(const void* data, int64_t at) const {
    if (is_eight_bit) return value(static_cast<const unsigned char*>(data)[at]);
    if (element == Element::kFloat32) return static_cast<const float*>(data)[at];
    return value(static_cast<const uint16_t*>(data)[at]);
  }
};

}  // namespace fulmen::compat
