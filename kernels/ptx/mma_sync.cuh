// A warp's matrix product, and the loads of its operands. Every lane must call each of them.
//
// Fragments are made of 8 x 8 matrices of 16-bit elements, one register each: lane l holds the
// columns 2 (l % 4) and 2 (l % 4) + 1 of row l / 4.
#pragma once

#include "common/element.h"

namespace fulmen::ptx {

// Loads four matrices from shared memory. Lane l names the 16 bytes that are row l % 8 of matrix
// l / 8, and x[i] receives matrix i or, if kTransposed, its transpose.
template <bool kTransposed>
FULMEN_INLINE void load_matrices(uint32_t* x, uint32_t row_address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(row_address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(row_address)
                 : "memory");
  }
}

// D (16 x 8, fp32) += A (16 x 16) B^T, where B is 8 x 16. a[0] to a[3] are A's upper left, lower
// left, upper right and lower right matrices, and b[0] and b[1] are B's left and right. d[0] and
// d[1] are the lane's two columns of row l / 4, and d[2] and d[3] those of the row 8 below.
template <Element kElement>
FULMEN_INLINE void mma_sync(float* d, const uint32_t* a, const uint32_t* b) {
#define FULMEN_MMA_SYNC(type)                                                         \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kElement == Element::kBfloat16) {
    FULMEN_MMA_SYNC("bf16");
  } else {
    FULMEN_MMA_SYNC("f16");
  }
#undef FULMEN_MMA_SYNC
}

}  // namespace fulmen::ptx
