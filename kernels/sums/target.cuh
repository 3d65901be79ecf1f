// Writes sums.
#pragma once

#include "common/numbers.cuh"
#include "sums/parameters.h"

namespace fulmen::sums {

FULMEN_INLINE int64_t offset_in(const Target& to, int32_t part, int32_t sequence, int32_t head,
                                int32_t query, int32_t key) {
  return part * to.part_stride + sequence * to.strides[0] + head * to.strides[1] +
         query * to.strides[2] + key * to.strides[3];
}

FULMEN_INLINE void store(const Target& to, int64_t offset, float sum) {
  store_as(to.element, to.data, offset, sum * to.factor);
}

}  // namespace fulmen::sums
