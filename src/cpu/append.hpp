// Writes a run's new keys and values into the cache.
#pragma once

#include "cpu/kernels.hpp"
#include "problem/problem.hpp"

namespace fulmen::cpu {

// It does nothing if the problem has none.
void append(const Problem& problem, const fulmen_arguments& arguments, const Kernels& kernels);

}  // namespace fulmen::cpu
