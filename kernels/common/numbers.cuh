// Elements whose type is known only when a kernel runs.
#pragma once

#include "ptx/math.cuh"

namespace fulmen {

// `element` has 16 bits, here and below.
FULMEN_INLINE float2 unpack_as(Element element, uint32_t pair) {
  return element == Element::kFloat16 ? ptx::unpack<Element::kFloat16>(pair)
                                      : ptx::unpack<Element::kBfloat16>(pair);
}

FULMEN_INLINE uint32_t pack_as(Element element, float low, float high) {
  return element == Element::kFloat16 ? ptx::pack<Element::kFloat16>(low, high)
                                      : ptx::pack<Element::kBfloat16>(low, high);
}

// For any element, and so the next two.
FULMEN_INLINE float load_as(Element element, const void* data, int64_t offset) {
  if (element == Element::kFloat32) return static_cast<const float*>(data)[offset];
  return unpack_as(element, static_cast<const uint16_t*>(data)[offset]).x;
}

FULMEN_INLINE float round_as(Element element, float x) {
  return element == Element::kFloat32 ? x : unpack_as(element, pack_as(element, x, 0.0F)).x;
}

FULMEN_INLINE void store_as(Element element, void* data, int64_t offset, float x) {
  if (element == Element::kFloat32) {
    static_cast<float*>(data)[offset] = x;
  } else {
    static_cast<uint16_t*>(data)[offset] = static_cast<uint16_t>(pack_as(element, x, 0.0F));
  }
}

}  // namespace fulmen
