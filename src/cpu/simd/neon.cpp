#define FULMEN_CPU_NEON
#include "cpu/simd/table.hpp"

namespace fulmen::cpu::neon {

extern constexpr Kernels kKernels = make_table("neon");

}  // namespace fulmen::cpu::neon
