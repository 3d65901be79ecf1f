// What the workers do for a Reading. They rotate or scale Q once, where it lies in shared memory,
// and rotate K in registers, on its way into the product.
#pragma once

#include "common/numbers.cuh"
#include "decode/products.cuh"

namespace fulmen::decode {

// All workers call these two. The first is ahead of the barrier at which they start.
FULMEN_INLINE void fetch_rates(const Rates& rates, Extras& extras) {
  static_assert(kConfig.rates() <= kWorkerThreads);
  const int pair = static_cast<int>(threadIdx.x) - kLoaderThreads;
  if (pair < rates.pairs) extras.rates[pair] = rates.of(pair);
}

FULMEN_INLINE void adjust_queries(const Parameters& p, const Piece& piece, const Extras& extras,
                                  QueryTile& q) {
  const int width = kRotates ? p.reading.rates.pairs : p.kv.k_tail.dim;
  ROLLED
  for (int i = static_cast<int>(threadIdx.x) - kLoaderThreads; i < piece.rows * width;
       i += kWorkerThreads) {
    const int row = i / width;
    const auto at = [&](int column) {
      return const_cast<uint16_t*>(&q.at(row, column / 8).x[column % 8]);
    };
    const auto read = [&](int column) { return load_as(kElement, at(column), 0); };
    const auto write = [&](int column, float x) { store_as(kElement, at(column), 0, x); };
    const int n = i % width;
    if constexpr (kRotates) {
      const int32_t position = piece.row(p, row).query + piece.key_count - piece.queries.length;
      float a = read(n);
      float b = read(n + width);
      Turn::by(phase_of(extras.rates[n], position)).apply(a, b);
      write(n, a), write(n + width, b);
    } else {
      write(p.kv.k.dim + n, read(p.kv.k.dim + n) * p.reading.tail_scale);
    }
  }
  ptx::sync_named<kWorkerThreads>(kWorkerBarrier);
}

// A warp's keys in a tile: which the first is, and what their codes are multiplied by.
struct Turner {
  const uint64_t* rates;
  int32_t pairs;  // A multiple of the columns of one load.
  int32_t first_key;
  float scale;

  // `low` and `high` are two adjacent columns of each half, and `phases` those of their pairs.
  FULMEN_INLINE void turn(float2 low, float2 high, const uint32_t* phases, uint32_t& to_low,
                          uint32_t& to_high) const {
    const auto by = [&](uint32_t phase) {
      const float angle = static_cast<float>(static_cast<int32_t>(phase)) * kRadiansOfPhase;
      const Turn unit{ptx::cos(angle), ptx::sin(angle)};
      return kHasCodes ? Turn{unit.cos * scale, unit.sin * scale} : unit;
    };
    by(phases[0]).apply(low.x, high.x);
    by(phases[1]).apply(low.y, high.y);
    to_low = ptx::pack<kElement>(low.x, low.y);
    to_high = ptx::pack<kElement>(high.x, high.y);
  }
};

// The n-th pair of values in a register of K.
FULMEN_INLINE float2 values_of(uint32_t x, int n) {
  if constexpr (!kHasCodes) return ptx::unpack<kElement>(x);
  return ptx::unpack<Element::kFloat16>(n == 0 ? halves_of<0, 1>(x) : halves_of<2, 3>(x));
}

// As products_of(). A load from each half of the columns gives a lane both members of its pairs.
template <int kKeys>
FULMEN_INLINE Accumulator<kKeys> rotated_products_of(const QueryTile& q, int first_row,
                                                     const Stage& stage, int first_key,
                                                     const Turner& turner) {
  constexpr int kSteps = kHasCodes ? 2 : 1;
  constexpr int kOwn = 4 * kSteps;  // Of the 16 * kSteps columns of a load.
  const int lane = ptx::lane();
  const int loads = turner.pairs / (16 * kSteps);
  Accumulator<kKeys> s{};
#pragma unroll(kConfig.v_dim < 256 ? 2 : 1)  // The widest output leaves too few registers for two.
  for (int load = 0; load < loads; ++load) {
    uint32_t a[2][kSteps][4];
    uint32_t starts[2];
    UNROLLED
    for (int half = 0; half < 2; ++half) {
      const int at = load + half * loads;
      starts[half] = stage.address(first_key + lane % 8 + lane / 16 * 8, 2 * at + lane / 8 % 2);
      UNROLLED
      for (int i = 0; i < kSteps; ++i) read_queries(a[half][i], q, first_row, at * kSteps + i, 0);
    }
    // A step is cut off at 2^-32 of a circle, which a tile has too few of to show.
    uint32_t phases[kOwn];
    uint32_t steps[kOwn];
    UNROLLED
    for (int n = 0; n < kOwn; ++n) {
      const int column =
          (2 * load + n / (kOwn / 2)) * 2 * kOwn + lane % 4 * kOwn / 2 + n % (kOwn / 2);
      phases[n] = phase_of(turner.rates[column], turner.first_key + lane / 4);
      steps[n] = phase_of(turner.rates[column], 8);
    }
    UNROLLED
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t x[2][4];
      UNROLLED
      for (int half = 0; half < 2; ++half) {
        ptx::load_matrices<false>(x[half], Stage::moved(starts[half], key, 0));
      }
      UNROLLED
      for (int octet = 0; octet < 2; ++octet) {
        uint32_t b[2][2 * kSteps];
        UNROLLED
        for (int n = 0; n < 2 * kSteps; ++n) {
          const int i = 2 * octet + n / kSteps;
          turner.turn(values_of(x[0][i], n % kSteps), values_of(x[1][i], n % kSteps),
                      &phases[2 * n], b[0][n], b[1][n]);
        }
        UNROLLED
        for (int i = 0; i < 2 * kSteps; ++i) {
          ptx::mma_sync<kElement>(&s.x[key / 2 + 4 * octet], a[i / kSteps][i % kSteps],
                                  &b[i / kSteps][i % kSteps * 2]);
        }
        UNROLLED
        for (int n = 0; n < kOwn; ++n) phases[n] += steps[n];
      }
    }
  }
  return s;
}

}  // namespace fulmen::decode
