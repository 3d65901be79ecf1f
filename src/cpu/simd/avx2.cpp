#define FULMEN_CPU_AVX2
#include "cpu/simd/table.hpp"

namespace fulmen::cpu::avx2 {

extern constexpr Kernels kKernels = make_table("avx2");

}  // namespace fulmen::cpu::avx2
