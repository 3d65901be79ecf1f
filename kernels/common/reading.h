// What may change q, k and v as they are read: a rotation of every key, scales for each slot of a
// cache, and a factor of q's tail. Every back end takes the rules from here.
#pragma once

#include "common/base.h"

namespace fulmen {

constexpr float kRadiansOfPhase = 6.28318531F * 0x1p-32F;

// A phase counts 2^32 to the circle. It is exact at any position, as an angle in fp32 is not.
FULMEN_INLINE constexpr uint32_t phase_of(uint64_t rate, int32_t position) {
  return static_cast<uint32_t>(rate * static_cast<uint64_t>(int64_t{position}) >> 32);
}

struct Turn {
  float cos;
  float sin;

  // The series serve an eighth of the circle on either side of an axis.
  FULMEN_INLINE static Turn by(uint32_t phase) {
    const uint32_t quarters = (phase + (1U << 29)) >> 30;
    const float x =
        static_cast<float>(static_cast<int32_t>(phase - (quarters << 30))) * kRadiansOfPhase;
    const float y = x * x;
    const float c = 1 + y * (-0.5F + y * (1.0F / 24 + y * (-1.0F / 720 + y * (1.0F / 40320))));
    const float s =
        x + x * y * (-1.0F / 6 + y * (1.0F / 120 + y * (-1.0F / 5040 + y * (1.0F / 362880))));
    const float cos = quarters % 2 == 0 ? c : s;
    const float sin = quarters % 2 == 0 ? s : c;
    return {((quarters + 1) & 2) == 0 ? cos : -cos, (quarters & 2) == 0 ? sin : -sin};
  }

  FULMEN_INLINE void apply(float& a, float& b) const {
    const float first = a * cos - b * sin;
    b = a * sin + b * cos;
    a = first;
  }
};

// How far each pair of columns turns with each position, of 2^64. `data` is null if none does.
struct Rates {
  const int64_t* data;
  int64_t stride;
  int32_t pairs;
  int32_t first_column;
  bool interleaved;

  FULMEN_INLINE uint64_t of(int32_t pair) const { return data[pair * stride]; }
};

// The factors of a cache's codes.
struct SlotScales {
  const float* data;
  int64_t strides[4];
  int32_t group_columns;
  int32_t columns;  // Those after them have the factor 1. It is 0 if there are no scales.

  FULMEN_INLINE float at(int32_t page, int32_t token, int32_t head, int32_t column) const {
    if (column >= columns) return 1.0F;
    return data[page * strides[0] + token * strides[1] + head * strides[2] +
                column / group_columns * strides[3]];
  }
};

struct Reading {
  Rates rates;
  SlotScales k_scales;
  SlotScales v_scales;
  float tail_scale;
};

}  // namespace fulmen
