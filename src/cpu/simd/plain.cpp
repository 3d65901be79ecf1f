#include "cpu/simd/table.hpp"

namespace fulmen::cpu::plain {

extern constexpr Kernels kKernels = make_table("plain");

}  // namespace fulmen::cpu::plain
