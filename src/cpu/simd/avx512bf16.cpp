// The products of bf16 pairs. All else that these two sets do is AVX-512's.
#define FULMEN_CPU_AVX512
#define FULMEN_CPU_AVX512BF16
#include "cpu/simd/pair_softmax.hpp"
#include "cpu/simd/tile_product.hpp"

namespace fulmen::cpu::avx512bf16 {
namespace {

struct PairTerms {
  static FULMEN_INLINE Floats spread(const float* a) {
    return bits_as<Floats>(splat(read<int32_t>(a)));
  }
  static FULMEN_INLINE Floats add(Floats a, Floats b, Floats sum) {
    return _mm512_dpbf16_ps(sum, bits_as<__m512bh>(a), bits_as<__m512bh>(b));
  }
};

}  // namespace

extern constexpr PairKernels kOnVectors = make_pair_table(multiply_panels<PairTerms, false>);
extern constexpr PairKernels kOnTiles = make_pair_table(multiply_tiles, TileUnit::hold);

}  // namespace fulmen::cpu::avx512bf16
