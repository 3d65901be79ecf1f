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

// Two bytes of `four` as a pair of elements. Every code is exact in both types.
template <int kLow, int kHigh>
FULMEN_INLINE uint32_t widen_codes(uint32_t four) {
  const uint32_t halves = kConfig.codes == Codes::kE5m2
                              ? ptx::select_bytes(four, 0x0404 | kLow << 4 | kHigh << 12)
                              : ptx::widen_e4m3(ptx::select_bytes(four, kLow | kHigh << 4));
  if constexpr (kElement == Element::kFloat16) return halves;
  const float2 pair = ptx::unpack<Element::kFloat16>(halves);
  return ptx::pack<kElement>(pair.x, pair.y);
}

// The left operand for 16 columns of Q.
FULMEN_INLINE void read_queries(uint32_t* a, const QueryTile& q, int first_row, int step) {
  const int lane = ptx::lane();
  if constexpr (kHasCodes) {
    UNROLLED
    for (int row = 0; row < 2; ++row) {
      const auto& chunk = q.at(first_row + row_in_warp(row), 2 * step + lane / 2 % 2);
      const uint2 four = reinterpret_cast<const uint2*>(&chunk)[lane % 2];
      a[row] = four.x;
      a[row + 2] = four.y;
    }
  } else {
    const uint32_t start = q.address(first_row + lane % 16, lane / 16);
    ptx::load_matrices<false>(a, QueryTile::moved(start, 0, 2 * step));
  }
}

// Q K^T, for 16 rows and kKeys keys.
template <int kKeys>
FULMEN_INLINE Accumulator<kKeys> products_of(const QueryTile& q, int first_row, const Stage& stage,
                                             int first_key) {
  constexpr int kSteps = kHasCodes ? 2 : 1;  // That one load of K serves.
  // Few keys would leave the tensor cores waiting for their own sums.
  constexpr int kChains = kKeys == 16 ? 2 : 1;
  const int lane = ptx::lane();
  const uint32_t start = stage.address(first_key + lane % 8 + lane / 16 * 8, lane / 8 % 2);
  Accumulator<kKeys> s[kChains] = {};
  UNROLLED
  for (int load = 0; load < kConfig.qk_dim / 16 / kSteps; ++load) {
    uint32_t a[kSteps][4];
    UNROLLED
    for (int i = 0; i < kSteps; ++i) read_queries(a[i], q, first_row, load * kSteps + i);
    UNROLLED
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t x[4];
      ptx::load_matrices<false>(x, Stage::moved(start, key, 2 * load));
      UNROLLED
      for (int i = 0; i < 4; i += 2 / kSteps) {
        float* sums = &s[load % kChains].x[key / 2 + i / 2 * 4];
        if constexpr (kHasCodes) {
          const uint32_t b[2] = {widen_codes<0, 1>(x[i]), widen_codes<2, 3>(x[i])};
          ptx::mma_sync<kElement>(sums, a[i % kSteps], b);
        } else {
          ptx::mma_sync<kElement>(sums, a[0], &x[i]);
        }
      }
    }
  }
  UNROLLED
  for (int i = 0; i < kKeys / 2 * (kChains - 1); ++i) s[0].x[i] += s[kChains - 1].x[i];
  return s[0];
}

// O += P V. `first_column` is a multiple of kColumns, which is a power of two.
template <int kColumns, int kKeys>
FULMEN_INLINE void add_values(Accumulator<kColumns>& o, const Operand<kKeys>& p, const Stage& stage,
                              int first_key, int first_column) {
  constexpr int kChunkColumns = kHasCodes ? 16 : 8;
  const int lane = ptx::lane();
  const uint32_t start = stage.address(
      first_key + lane % 16, 8 * kFirstValueSlab + first_column / kChunkColumns + lane / 16);
  UNROLLED
  for (int key = 0; key < kKeys; key += 16) {
    UNROLLED
    for (int chunk = 0; chunk < kColumns / kChunkColumns; chunk += 2) {
      uint32_t x[4];
      ptx::load_matrices<true>(x, Stage::moved(start, key, chunk));
      UNROLLED
      for (int i = 0; i < 4; i += 2) {
        float* sums = &o.x[(chunk + i / 2) * kChunkColumns / 2];
        if constexpr (kHasCodes) {
          const uint32_t even[2] = {widen_codes<0, 2>(x[i]), widen_codes<0, 2>(x[i + 1])};
          const uint32_t odd[2] = {widen_codes<1, 3>(x[i]), widen_codes<1, 3>(x[i + 1])};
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
