// The emulator's ptx/mma_sync.cuh.
#pragma once

#include "ptx/math.cuh"

namespace fulmen::ptx {

template <bool kTransposed>
void load_matrices(uint32_t* x, uint32_t row_address) {
  emulator::load_matrices(x, row_address, kTransposed);
}

template <Element kElement>
void mma_sync(float* d, const uint32_t* a, const uint32_t* b) {
  emulator::warp_product(emulator::format_of(kElement), d, a, b);
}

}  // namespace fulmen::ptx
