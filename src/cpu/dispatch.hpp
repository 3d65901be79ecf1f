// Chooses the instruction set.
#pragma once

#include <string>

#include "cpu/kernels.hpp"

namespace fulmen::cpu {

// The sets that this processor runs, the default first, as "avx2, plain".
std::string supported_names();

// The first of them, or the one that FULMEN_CPU_ISA names. Throws if that is none of them.
// Its products in bf16 may be used only with `for_bf16`.
const Kernels& choose_kernels(bool for_bf16);

}  // namespace fulmen::cpu
