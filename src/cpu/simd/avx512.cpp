#define FULMEN_CPU_AVX512
#include "cpu/simd/table.hpp"

namespace fulmen::cpu::avx512 {

extern constexpr Kernels kKernels = make_table("avx512");

}  // namespace fulmen::cpu::avx512
