// A warp's two products with mma.sync, from a cache of 16 or 8 bits.
//
// ldmatrix moves 8-bit codes in pairs, so a lane gets four adjacent columns where the product wants
// two and two. The order of a sum is free: Q is read to match, and the output's columns are
// renamed.
#pragma once

#include "decode/loader.cuh"
#include "ptx/mma_sync.cuh"

namespace fulmen::decode {

constexpr bool kHasCodes = kConfig.codes != Codes::kNone;

// Two bytes of `four` as a pair of fp16, in which every code is exact.
template <int kLow, int kHigh>
FULMEN_INLINE uint32_t halves_of(uint32_t four) {
  return kConfig.codes == Codes::kE5m2
             ? ptx::select_bytes(four, 0x0404 | kLow << 4 | kHigh << 12)
             : ptx::widen_e4m3(ptx::select_bytes(four, kLow | kHigh << 4));
}

// The same as a pair of elements, times their slots' scales if the kernel has those.
template <int kLow, int kHigh>
FULMEN_INLINE uint32_t widen_codes(uint32_t four, float2 scales) {
  const uint32_t halves = halves_of<kLow, kHigh>(four);
  if constexpr (kElement == Element::kFloat16 && !kHasSlotScales) return halves;
  const float2 pair = ptx::unpack<Element::kFloat16>(halves);
  return kHasSlotScales ? ptx::pack<kElement>(pair.x * scales.x, pair.y * scales.y)
                        : ptx::pack<kElement>(pair.x, pair.y);
}

// The left operand for the 16 columns of Q at `step` + `further`. The two have no bit in common.
FULMEN_INLINE void read_queries(uint32_t* a, const QueryTile& q, int first_row, int step,
                                int further) {
  const int lane = ptx::lane();
  if constexpr (kHasCodes) {
    UNROLLED
    for (int row = 0; row < 2; ++row) {
      // Whole slabs are added last, or each would take a register for its address.
      const auto& near =
          q.at(first_row + row_in_warp(row), 2 * (step + further % 4) + lane / 2 % 2);
      const auto& chunk = (&near)[further / 4 * kRows * 8];
      const uint2 four = reinterpret_cast<const uint2*>(&chunk)[lane % 2];
      a[row] = four.x;
      a[row + 2] = four.y;
    }
  } else {
    const uint32_t start = q.address(first_row + lane % 16, 2 * step + lane / 16);
    ptx::load_matrices<false>(a, QueryTile::moved(start, 0, 2 * further));
  }
}

// Q K^T, for 16 rows and kKeys keys, over one of kParts parts of the columns. A whole sum runs
// in the order of the columns, since the backward pass must find the same bits. `scales` are the
// stage's.
template <int kKeys, int kParts>
FULMEN_INLINE Accumulator<kKeys> products_of(const QueryTile& q, int first_row, const Stage& stage,
                                             const float* scales, int first_key, int part) {
  constexpr int kSteps = kHasCodes ? 2 : 1;  // That one load of K serves.
  constexpr int kLoads = kConfig.qk_dim / 16 / kSteps;
  const int lane = ptx::lane();
  // The parts take turns along the columns, which keeps the steps between addresses constant.
  const uint32_t start =
      stage.address(first_key + lane % 8 + lane / 16 * 8, 2 * part + lane / 8 % 2);
  Accumulator<kKeys> s{};
  UNROLLED
  for (int load = 0; load < kLoads; load += kParts) {
    if (load + kParts > kLoads && load + part >= kLoads) break;
    uint32_t a[kSteps][4];
    UNROLLED
    for (int i = 0; i < kSteps; ++i) {
      read_queries(a[i], q, first_row, part * kSteps + i, load * kSteps);
    }
    UNROLLED
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t x[4];
      ptx::load_matrices<false>(x, Stage::moved(start, key, 2 * load));
      float own[2] = {};
      UNROLLED
      for (int i = 0; kHasSlotScales && i < 2; ++i) {
        own[i] = scales[load / 4 * kKeyTile + first_key + key + 8 * i + lane / 4];
      }
      UNROLLED
      for (int i = 0; i < 4; i += 2 / kSteps) {
        float* sums = &s.x[key / 2 + i / 2 * 4];
        if constexpr (kHasCodes) {
          const float scale = own[i / 2];
          const uint32_t b[2] = {widen_codes<0, 1>(x[i], {scale, scale}),
                                 widen_codes<2, 3>(x[i], {scale, scale})};
          ptx::mma_sync<kElement>(sums, a[i % kSteps], b);
        } else {
          ptx::mma_sync<kElement>(sums, a[0], &x[i]);
        }
      }
    }
  }
  return s;
}

// O += P V. `first_column` is a multiple of kColumns, which is a power of two.
template <int kColumns, int kKeys>
FULMEN_INLINE void add_values(Accumulator<kColumns>& o, const Operand<kKeys>& p, const Stage& stage,
                              const float* scales, int first_key, int first_column) {
  constexpr int kChunkColumns = kHasCodes ? 16 : 8;
  const int lane = ptx::lane();
  const uint32_t start = stage.address(
      first_key + lane % 16, 8 * kFirstValueSlab + first_column / kChunkColumns + lane / 16);
  UNROLLED
  for (int key = 0; key < kKeys; key += 16) {
    float2 own[2] = {};
    UNROLLED
    for (int chunk = 0; chunk < kColumns / kChunkColumns; chunk += 2) {
      UNROLLED
      for (int i = 0; kHasSlotScales && chunk % 8 == 0 && i < 2; ++i) {
        const int slab = kFirstValueSlab + first_column / kSlabBytes + chunk / 8;
        own[i] = *reinterpret_cast<const float2*>(
            &scales[slab * kKeyTile + first_key + key + 8 * i + lane % 4 * 2]);
      }
      uint32_t x[4];
      ptx::load_matrices<true>(x, Stage::moved(start, key, chunk));
      UNROLLED
      for (int i = 0; i < 4; i += 2) {
        float* sums = &o.x[(chunk + i / 2) * kChunkColumns / 2];
        if constexpr (kHasCodes) {
          const uint32_t even[2] = {widen_codes<0, 2>(x[i], own[0]),
                                    widen_codes<0, 2>(x[i + 1], own[1])};
          const uint32_t odd[2] = {widen_codes<1, 3>(x[i], own[0]),
                                   widen_codes<1, 3>(x[i + 1], own[1])};
          ptx::mma_sync<kElement>(sums, &p.x[key / 4], even);
          ptx::mma_sync<kElement>(sums + 4, &p.x[key / 4], odd);
        } else {
          ptx::mma_sync<kElement>(sums, &p.x[key / 4], &x[i]);
        }
      }
    }
  }
}

// Writes one of the thread's rows of what add_values() has summed.
template <int kColumns>
FULMEN_INLINE void store_sums(float* to, Accumulator<kColumns>& o, int row) {
  if constexpr (kHasCodes) {
    UNROLLED
    for (int n = 0; n < o.kPerRow; n += 4) {
      *reinterpret_cast<float4*>(to + 4 * n + ptx::lane() % 4 * 4) = {
          o.at(row, n), o.at(row, n + 2), o.at(row, n + 1), o.at(row, n + 3)};
    }
  } else {
    store_row(to, kColumns, o, row);
  }
}

}  // namespace fulmen::decode
