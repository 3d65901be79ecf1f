// A thread's place in a grid of blocks of kUtilityThreads, for kernels that take any grid.
#pragma once

#include "common/utility_parameters.h"

namespace fulmen {

FULMEN_INLINE int64_t thread_in_grid() {
  return int64_t{blockIdx.x} * kUtilityThreads + threadIdx.x;
}
FULMEN_INLINE int64_t threads_in_grid() { return int64_t{gridDim.x} * kUtilityThreads; }

// Takes the last digit off a number whose digits have different bases.
FULMEN_INLINE int32_t take_digit(int64_t& number, int32_t base) {
  const auto digit = static_cast<int32_t>(number % base);
  number /= base;
  return digit;
}

}  // namespace fulmen
