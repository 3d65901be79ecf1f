// How the kernels that take any grid of blocks of kUtilityThreads find their work.
#pragma once

#include "common/geometry.h"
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

// Whether a token belongs to a sequence.
FULMEN_INLINE bool is_covered(const Packing& packing, int32_t batch, int32_t token) {
  if (!packing.offsets) return !kHasLengths || token < packing.length_of_entry(batch);
  if (packing.sequences == 0) return false;
  const int32_t sequence = packing.last_where([&](int32_t n) { return packing.start(n) <= token; });
  return packing.tokens_of(sequence).contains(token);
}

}  // namespace fulmen
