// Shared memory.
#pragma once

#include "common/base.h"

namespace fulmen::ptx {

// The block's dynamic shared memory, seen as a T.
template <class T>
FULMEN_INLINE T& dynamic_shared() {
  extern __shared__ __align__(1024) char memory[];
  return *reinterpret_cast<T*>(memory);
}

FULMEN_INLINE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Stores four 8 x 8 matrices of 16-bit elements. Lane l names row l % 8 of matrix l / 8, and holds
// in x[i] the columns 2 (l % 4) and 2 (l % 4) + 1 of row l / 4 of matrix i.
FULMEN_INLINE void store_matrices(uint32_t row_address, const uint32_t* x) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
      : "memory");
}

// TMA and wgmma read shared memory through another proxy than the one that threads write through.
// Each writing thread calls this before the barrier that announces its writes.
FULMEN_INLINE void publish_to_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace fulmen::ptx
