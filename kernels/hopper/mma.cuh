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

// In a cluster, an address has its block's rank from bit 24 up, where it would spoil a descriptor.
constexpr uint32_t offset_bits_of(const auto& config) {
  if constexpr (requires { config.blocks; }) {
    if (config.blocks > 1) return (1 << 24) - 1;
  }
  return ~0U;
}

// Opaque to the compiler, which would otherwise keep every step's descriptor alive across a loop.
FULMEN_INLINE uint32_t units_of(const void* start) {
  constexpr uint32_t kOffsetBits = offset_bits_of(kConfig);
  uint32_t units = (ptx::shared_address(start) & kOffsetBits) / 16;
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

// The same in e4m3, two to an element of the tiles, for the rows of B from `first_column` on.
// It needs no fence of its own straight after another product.
template <bool kFence = true, int kColumns, int kRowsA, int kRowsB, int kDepth>
FULMEN_INLINE void start_e4m3_product(Accumulator<kColumns>& result, const Tile<kRowsA, kDepth>& a,
                                      int first_row, const Tile<kRowsB, kDepth>& b,
                                      int first_column) {
  const uint32_t a_units = units_of(a.slabs[0][first_row]);
  const uint32_t b_units = units_of(b.slabs[0][first_column]);
  if (kFence) ptx::fence_mma();
  ptx::mma_shared_e4m3<false>(result.x, ptx::descriptor(a_units), ptx::descriptor(b_units));
  UNROLLED
  for (int step = 1; step < kDepth / 16; ++step) {
    ptx::mma_shared_e4m3<true>(result.x, descriptor_at(a_units, kRowsA, step),
                               descriptor_at(b_units, kRowsB, step));
  }
  ptx::commit_mma();
}

// One part of result = A B^T in e4m3, where `a` is that part of A's depth. Part 0 starts the sum.
template <int kPart, int kRowsB, int kDepth, int kPartDepth>
FULMEN_INLINE void start_e4m3_update(Accumulator<kRowsB>& result, const Operand<kPartDepth>& a,
                                     const Tile<kRowsB, kDepth>& b) {
  constexpr int kFirst = kPart * kPartDepth / 16;
  const uint32_t b_units = units_of(b.slabs[0]);
  ptx::fence_mma();
  ptx::mma_registers_e4m3<kPart != 0>(result.x, a.x, descriptor_at(b_units, kRowsB, kFirst));
  UNROLLED
  for (int step = 1; step < kPartDepth / 16; ++step) {
    ptx::mma_registers_e4m3<true>(result.x, &a.x[4 * step],
                                  descriptor_at(b_units, kRowsB, kFirst + step));
  }
  ptx::commit_mma();
}

// result = A^T B, or += if kAdd, for one slab of A and the slabs of B from this one on.
template <Element kElement, bool kAdd = false, int kColumns, int kDepth>
FULMEN_INLINE void start_transpose_product(Accumulator<kColumns>& result,
                                           const uint16_t (&a)[kDepth][kSlabColumns],
                                           const uint16_t (&b)[kDepth][kSlabColumns]) {
  const uint32_t a_units = units_of(a);
  const uint32_t b_units = units_of(b) + (kColumns > kSlabColumns ? kDepth * kRowUnits << 16 : 0);
  ptx::fence_mma();
  ptx::mma_shared<kElement, kAdd, true>(result.x, ptx::descriptor(a_units),
                                        ptx::descriptor(b_units));
  UNROLLED
  for (int row = 16; row < kDepth; row += 16) {
    ptx::mma_shared<kElement, true, true>(result.x, ptx::descriptor(a_units + row * kRowUnits),
                                          ptx::descriptor(b_units + row * kRowUnits));
  }
  ptx::commit_mma();
}

// result = A B, or += if `add`, which is the same in all threads. The caller pins both fragments,
// before any product that is still running.
template <Element kElement, int kDepth, int kColumns>
FULMEN_INLINE void start_product(Accumulator<kColumns>& result, const Operand<kDepth>& a,
                                 const Tile<kDepth, kColumns>& b, bool add) {
  const uint32_t b_units = units_of(b.slabs[0]) + (kDepth * kRowUnits << 16);
  ptx::fence_mma();
  ptx::mma_registers<kElement>(result.x, a.x, ptx::descriptor(b_units), add);
  UNROLLED
  for (int step = 1; step < kDepth / 16; ++step) {
    ptx::mma_registers<kElement>(result.x, &a.x[4 * step],
                                 ptx::descriptor(b_units + step * 16 * kRowUnits));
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
