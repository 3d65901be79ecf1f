// A warpgroup's matrix products on tiles and fragments. Each start_*() commits one group, which
// finish() waits for.
#pragma once

#include "hopper/tile.cuh"
#include "ptx/wgmma.cuh"

namespace fulmen::hopper {

template <class Fragment>
FULMEN_INLINE void pin(Fragment& fragment) {
  UNROLLED
  for (int i = 0; i < Fragment::kSize; ++i) ptx::pin(fragment.x[i]);
}

// Waits for all but the latest `kPending` products, the last of which wrote `result`.
template <int kPending, int kColumns>
FULMEN_INLINE void finish(Accumulator<kColumns>& result) {
  ptx::wait_for_mma<kPending>();
  pin(result);
}

// Descriptors count in units of 16 bytes.
constexpr uint32_t kRowUnits = kSlabColumns * 2 / 16;

// Opaque to the compiler, which would otherwise keep every step's descriptor alive across a loop.
FULMEN_INLINE uint32_t units_of(const void* start) {
  uint32_t units = ptx::shared_address(start) / 16;
  ptx::pin(units);
  return units;
}

// Of one step of 16 columns along a tile with that many rows.
FULMEN_INLINE uint64_t descriptor_at(uint32_t units, int rows, int step) {
  return ptx::descriptor(units + step / 4 * rows * kRowUnits + step % 4 * 2);
}

// result = A B^T, or += if kAdd, for the 64 rows of A from `first_row` on.
template <Element kElement, bool kAdd = false, int kRowsA, int kRowsB, int kDepth>
FULMEN_INLINE void start_product_with_transpose(Accumulator<kRowsB>& result,
                                                const Tile<kRowsA, kDepth>& a, int first_row,
                                                const Tile<kRowsB, kDepth>& b) {
  const uint32_t a_units = units_of(a.slabs[0][first_row]);
  const uint32_t b_units = units_of(b.slabs[0]);
  ptx::fence_mma();
  ptx::mma_shared<kElement, kAdd, false>(result.x, ptx::descriptor(a_units),
                                         ptx::descriptor(b_units));
  UNROLLED
  for (int step = 1; step < kDepth / 16; ++step) {
    ptx::mma_shared<kElement, true, false>(result.x, descriptor_at(a_units, kRowsA, step),
                                           descriptor_at(b_units, kRowsB, step));
  }
  ptx::commit_mma();
}

// The same in e4m3, two to an element of the tiles. A may also be an operand in registers.
template <int kRowsB, int kDepth>
FULMEN_INLINE void start_e4m3_steps(const Tile<kRowsB, kDepth>& b, const auto& take_step) {
  const uint32_t b_units = units_of(b.slabs[0]);
  ptx::fence_mma();
  UNROLLED
  for (int step = 0; step < kDepth / 16; ++step)
    take_step(step, descriptor_at(b_units, kRowsB, step));
  ptx::commit_mma();
}

template <int kRowsA, int kRowsB, int kDepth>
FULMEN_INLINE void start_e4m3_product(Accumulator<kRowsB>& result, const Tile<kRowsA, kDepth>& a,
                                      int first_row, const Tile<kRowsB, kDepth>& b) {
  const uint32_t a_units = units_of(a.slabs[0][first_row]);
  start_e4m3_steps(b, [&](int step, uint64_t right) {
    const uint64_t left = descriptor_at(a_units, kRowsA, step);
    step == 0 ? ptx::mma_shared_e4m3<false>(result.x, left, right)
              : ptx::mma_shared_e4m3<true>(result.x, left, right);
  });
}

template <int kRowsB, int kDepth>
FULMEN_INLINE void start_e4m3_product(Accumulator<kRowsB>& result, const Operand<kDepth>& a,
                                      const Tile<kRowsB, kDepth>& b) {
  start_e4m3_steps(b, [&](int step, uint64_t right) {
    step == 0 ? ptx::mma_registers_e4m3<false>(result.x, a.x, right)
              : ptx::mma_registers_e4m3<true>(result.x, &a.x[4 * step], right);
  });
}

// result = A^T B, for one slab of each.
template <Element kElement, int kDepth>
FULMEN_INLINE void start_transpose_product(Accumulator<kSlabColumns>& result,
                                           const uint16_t (&a)[kDepth][kSlabColumns],
                                           const uint16_t (&b)[kDepth][kSlabColumns]) {
  const uint32_t a_units = units_of(a);
  const uint32_t b_units = units_of(b);
  ptx::fence_mma();
  ptx::mma_shared<kElement, false, true>(result.x, ptx::descriptor(a_units),
                                         ptx::descriptor(b_units));
  UNROLLED
  for (int row = 16; row < kDepth; row += 16) {
    ptx::mma_shared<kElement, true, true>(result.x, ptx::descriptor(a_units + row * kRowUnits),
                                          ptx::descriptor(b_units + row * kRowUnits));
  }
  ptx::commit_mma();
}

// result += A B. The caller pins both fragments, before any product that is still running.
// ptxas refuses an instruction whose own registers exceed the kernel's count at launch, so a kernel
// of four warpgroups takes 256 columns in two parts.
template <Element kElement, int kParts = 1, int kDepth, int kColumns>
FULMEN_INLINE void start_update(Accumulator<kColumns>& result, const Operand<kDepth>& a,
                                const Tile<kDepth, kColumns>& b) {
  constexpr int kWidth = kColumns / kParts;
  const uint32_t b_units = units_of(b.slabs[0]) + (kDepth * kRowUnits << 16);
  ptx::fence_mma();
  UNROLLED
  for (int i = 0; i < kDepth / 16 * kParts; ++i) {
    const int step = i / kParts;
    const int column = i % kParts * kWidth;
    ptx::mma_registers<kElement>(
        reinterpret_cast<float(&)[kWidth / 2]>(result.x[column / 2]), &a.x[4 * step],
        ptx::descriptor(b_units + (column / kSlabColumns * kDepth + step * 16) * kRowUnits));
  }
  ptx::commit_mma();
}

}  // namespace fulmen::hopper
