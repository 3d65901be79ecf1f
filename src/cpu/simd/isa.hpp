// All that differs between instruction sets: the shape of the registers, and the few operations
// that the compiler's vector types do not express.
//
// Each set has its own namespace, FULMEN_ISA. Code in simd/ must call no inline function from
// outside it unless that is FULMEN_INLINE, or the linker might keep this build's copy for everyone.
#pragma once

#include <cstdint>

#include "common/base.h"

#if defined(FULMEN_CPU_AVX512)
// GCC 12 warns about the undefined vectors in its own AVX-512 header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#ifdef FULMEN_CPU_AVX512BF16
#define FULMEN_ISA avx512bf16
#else
#define FULMEN_ISA avx512
#endif
#elif defined(FULMEN_CPU_AVX2)
#include <immintrin.h>
#define FULMEN_ISA avx2
#elif defined(FULMEN_CPU_NEON)
#include <arm_neon.h>
#define FULMEN_ISA neon
#else
#define FULMEN_ISA plain
#endif

namespace fulmen::cpu::FULMEN_ISA {

// A product keeps kBlockRows x kPanelVectors sums in registers, beside one row of the panel and one
// broadcast factor.
struct Geometry {
  int lanes;
  int block_rows;
  int panel_vectors;
};

#if defined(FULMEN_CPU_AVX512) || defined(FULMEN_CPU_WIDE_PLAIN)
constexpr Geometry kGeometry{16, 8, 3};
#elif defined(FULMEN_CPU_AVX2)
constexpr Geometry kGeometry{8, 4, 3};
#elif defined(FULMEN_CPU_NEON)
constexpr Geometry kGeometry{4, 8, 3};
#else
constexpr Geometry kGeometry{4, 4, 2};
#endif

constexpr int kLanes = kGeometry.lanes;
constexpr int kBlockRows = kGeometry.block_rows;
constexpr int kPanelVectors = kGeometry.panel_vectors;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

template <class To, class From>
FULMEN_INLINE To bits_as(From x) {
  return __builtin_bit_cast(To, x);
}

// These touch only the first `bytes` of a vector's memory, fewer than all. The rest reads as zeros.
#if defined(FULMEN_CPU_AVX512)

FULMEN_INLINE Floats read_first(const void* from, uint64_t bytes) {
  return bits_as<Floats>(_mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from));
}
FULMEN_INLINE void write_first(void* to, uint64_t bytes, Floats x) {
  _mm512_mask_storeu_epi8(to, (uint64_t{1} << bytes) - 1, bits_as<__m512i>(x));
}

#else

FULMEN_INLINE Floats read_first(const void* from, uint64_t bytes) {
  Floats x{};
  __builtin_memcpy(&x, from, bytes);
  return x;
}
FULMEN_INLINE void write_first(void* to, uint64_t bytes, Floats x) {
  __builtin_memcpy(to, &x, bytes);
}

#endif

// multiply_add(a, b, c) is a * b + c, rounded once where the hardware can.
// at_least(floor, x) is the greater of the two, and NaN if x is. If only `floor` is, it is either.
// to_fp16 rounds to the nearest, ties to even.

#if defined(FULMEN_CPU_AVX512)

FULMEN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
FULMEN_INLINE Floats at_least(Floats floor, Floats x) { return _mm512_max_ps(floor, x); }
FULMEN_INLINE Floats square_root(Floats x) { return _mm512_sqrt_ps(x); }
FULMEN_INLINE Floats from_fp16(Halves x) { return _mm512_cvtph_ps(bits_as<__m256i>(x)); }
FULMEN_INLINE Halves to_fp16(Floats x) {
  return bits_as<Halves>(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
FULMEN_INLINE Words widen(Halves x) {
  return bits_as<Words>(_mm512_cvtepu16_epi32(bits_as<__m256i>(x)));
}

#elif defined(FULMEN_CPU_AVX2)

FULMEN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
FULMEN_INLINE Floats at_least(Floats floor, Floats x) { return _mm256_max_ps(floor, x); }
FULMEN_INLINE Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }
FULMEN_INLINE Floats from_fp16(Halves x) { return _mm256_cvtph_ps(bits_as<__m128i>(x)); }
FULMEN_INLINE Halves to_fp16(Floats x) {
  return bits_as<Halves>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
FULMEN_INLINE Words widen(Halves x) {
  return bits_as<Words>(_mm256_cvtepu16_epi32(bits_as<__m128i>(x)));
}

#elif defined(FULMEN_CPU_NEON)

FULMEN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
FULMEN_INLINE Floats at_least(Floats floor, Floats x) { return vmaxq_f32(floor, x); }
FULMEN_INLINE Floats square_root(Floats x) { return vsqrtq_f32(x); }
FULMEN_INLINE Floats from_fp16(Halves x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
FULMEN_INLINE Halves to_fp16(Floats x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }
FULMEN_INLINE Words widen(Halves x) { return vmovl_u16(x); }

#else

FULMEN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
FULMEN_INLINE Floats at_least(Floats floor, Floats x) { return floor > x ? floor : x; }
FULMEN_INLINE Floats square_root(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}
FULMEN_INLINE Words widen(Halves x) { return __builtin_convertvector(x, Words); }

constexpr uint32_t kFp16Rebias = (127U - 15U) << 23;

FULMEN_INLINE Floats from_fp16(Halves x) {
  const Words sign = (widen(x) & 0x8000U) << 16;
  const Words size = widen(x) & 0x7fffU;
  const Words normal = (size << 13) + kFp16Rebias;
  const Floats subnormal = __builtin_convertvector(bits_as<Ints>(size), Floats) * 0x1p-24F;
  const Words finite = size < 0x0400U ? bits_as<Words>(subnormal) : normal;
  return bits_as<Floats>(sign | (size >= 0x7c00U ? normal + kFp16Rebias : finite));
}

FULMEN_INLINE Halves to_fp16(Floats x) {
  const Words sign = (bits_as<Words>(x) >> 16) & 0x8000U;
  const Words size = bits_as<Words>(x) & 0x7fffffffU;
  const Words normal = (size - kFp16Rebias + 0xfffU + ((size >> 13) & 1U)) >> 13;
  // The last place of 0.5 is that of an fp16 subnormal, so the addition does the rounding.
  const Words subnormal = bits_as<Words>(bits_as<Floats>(size) + 0.5F) - bits_as<uint32_t>(0.5F);
  Words half = size < bits_as<uint32_t>(0x1p-14F) ? subnormal : normal;
  half = size >= bits_as<uint32_t>(0x1p16F) ? Words{} + 0x7c00U : half;
  half = size > 0x7f800000U ? Words{} + 0x7e00U : half;
  return __builtin_convertvector(sign | half, Halves);
}

#endif

}  // namespace fulmen::cpu::FULMEN_ISA
