// e^x for x < 88. It is exactly 1 at 0, exactly 0 from -88 down to -inf, and NaN for NaN.
#pragma once

#include "cpu/simd/vector.hpp"

namespace fulmen::cpu::FULMEN_ISA {

constexpr float kLog2E = 1.44269504F;

// 1 + f * (c[0] + f * (c[1] + ...))
FULMEN_INLINE Floats polynomial(Floats f, const float (&c)[5]) {
  Floats sum = splat(c[4]);
  FULMEN_UNROLLED
  for (int i = 3; i >= 0; --i) sum = multiply_add(sum, f, splat(c[i]));
  return multiply_add(sum, f, splat(1.0F));
}

#ifdef FULMEN_CPU_AVX512BF16

// For weights that become bf16. It is within about 2 + |x| units in the last place.
FULMEN_INLINE Floats exponential(Floats x) {
  const Floats t = x * kLog2E;
  const Floats f = _mm512_reduce_ps(t, _MM_FROUND_FLOOR | _MM_FROUND_NO_EXC);
  // The minimax polynomial of 2^f on [0, 1].
  const Floats power =
      polynomial(f, {0.693151312F, 0.240164452F, 0.0557999075F, 0.0090170383F, 0.00186712629F});
  // Subnormal results are slow.
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(t, splat(-126.0F), _CMP_NLT_UQ), power, t);
}

#else

// To about two units in the last place.
FULMEN_INLINE Floats exponential(Floats x) {
  // Adding this rounds to an integer n, and leaves the exponent field of 2^n in the low bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  x = at_least(splat(-88.0F), x);
  const Floats rounded = multiply_add(x, splat(kLog2E), splat(kRounder));
  const Floats f = multiply_add(x, splat(kLog2E), kRounder - rounded);
  // The minimax polynomial of 2^f on [-1/2, 1/2].
  const Floats power =
      polynomial(f, {0.693147004F, 0.240222424F, 0.0555073358F, 0.00967151299F, 0.00132647273F});
  return power * bits_as<Floats>(bits_as<Words>(rounded) << 23);
}

#endif

}  // namespace fulmen::cpu::FULMEN_ISA
