// The emulator's ptx/math.cuh. Its approximations are rounded correctly, which the GPU's are not.
#pragma once

#include "common/element.h"
#include "machine.h"

namespace emulator {

constexpr Format format_of(fulmen::Element element) {
  return element == fulmen::Element::kBfloat16 ? Format::kBfloat16 : Format::kFloat16;
}

inline float flush(float x) {
  return __builtin_fabsf(x) < 0x1p-126F ? __builtin_copysignf(0.0F, x) : x;
}

}  // namespace emulator

namespace fulmen::ptx {

inline float infinity() { return __builtin_inff(); }

inline float exp2(float x) { return x < -126.0F ? 0.0F : __builtin_exp2f(x); }
inline float log2(float x) { return __builtin_log2f(emulator::flush(x)); }
inline float reciprocal(float x) { return emulator::flush(1.0F / emulator::flush(x)); }
inline float square_root(float x) { return __builtin_sqrtf(emulator::flush(x)); }
inline float sin(float x) { return __builtin_sinf(x); }
inline float cos(float x) { return __builtin_cosf(x); }

// Kernels are compiled with -ffp-contract=off.
inline float rounded_product(float a, float b) { return a * b; }

template <Element kElement>
uint32_t pack(float low, float high) {
  return emulator::pack(emulator::format_of(kElement), low, high);
}

inline uint32_t pack_e4m3(float a, float b, float c, float d) {
  using emulator::to_e4m3;
  return to_e4m3(a) | to_e4m3(b) << 8 | to_e4m3(c) << 16 | to_e4m3(d) << 24;
}

inline uint32_t select_bytes(uint32_t x, uint32_t selector) {
  uint32_t bytes = 0;
  for (int n = 0; n < 4; ++n) bytes |= (uint64_t{x} >> 8 * (selector >> 4 * n & 7) & 0xff) << 8 * n;
  return bytes;
}

inline uint32_t high_word_by_fp64(uint32_t constant, uint32_t x) {
  return static_cast<uint32_t>(uint64_t{constant} * x >> 32);
}

inline uint32_t spread_top_bits(uint32_t low, uint32_t high, int byte) {
  return (low >> (8 * byte + 7) & 1) * 0xffff | (high >> (8 * byte + 7) & 1) * 0xffff0000;
}

inline uint32_t widen_e4m3(uint32_t two) {
  using emulator::from_e4m3;
  return pack<Element::kFloat16>(from_e4m3(two & 0xff), from_e4m3(two >> 8 & 0xff));
}

template <Element kElement>
float2 unpack(uint32_t pair) {
  constexpr emulator::Format kFormat = emulator::format_of(kElement);
  return {emulator::widen(kFormat, pair & 0xffffU), emulator::widen(kFormat, pair >> 16)};
}

template <Element kElement>
uint32_t positive_part(uint32_t pair) {
  const float2 x = unpack<kElement>(pair);
  return pack<kElement>(x.x <= 0.0F ? 0.0F : x.x, x.y <= 0.0F ? 0.0F : x.y);
}

}  // namespace fulmen::ptx
