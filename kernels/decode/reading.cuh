// What the workers do for a Reading. They rotate or scale Q once, where it lies in shared memory,
// and rotate K in registers, on its way into the product.
#pragma once

#include "decode/products.cuh"

namespace fulmen::decode {

FULMEN_INLINE int worker_index() { return static_cast<int>(threadIdx.x) - kLoaderThreads; }

FULMEN_INLINE uint32_t* words_of(QueryTile& q, int row, int chunk) {
  return reinterpret_cast<uint32_t*>(const_cast<QueryTile::Chunk*>(&q.at(row, chunk)));
}

// All workers call the next three. This one is ahead of the barrier at which they start.
FULMEN_INLINE void fetch_rates(const Rates& rates, Extras& extras) {
  static_assert(kConfig.rates() <= kWorkerThreads);
  if (const int pair = worker_index(); pair < rates.pairs) extras.rates[pair] = rates.of(pair);
}

FULMEN_INLINE void rotate_queries(const Parameters& p, const Piece& piece, const Extras& extras,
                                  QueryTile& q) {
  const int words = p.reading.rates.pairs / 2;
  ROLLED
  for (int i = worker_index(); i < piece.rows * words; i += kWorkerThreads) {
    const int row = i / words;
    const int word = i % words;
    const int32_t position = piece.row(p, row).query + piece.key_count - piece.queries.length;
    uint32_t& first = words_of(q, row, word / 4)[word % 4];
    uint32_t& second = words_of(q, row, (word + words) / 4)[word % 4];
    float2 a = ptx::unpack<kElement>(first);
    float2 b = ptx::unpack<kElement>(second);
    Turn::by(phase_of(extras.rates[2 * word], position)).apply(a.x, b.x);
    Turn::by(phase_of(extras.rates[2 * word + 1], position)).apply(a.y, b.y);
    first = ptx::pack<kElement>(a.x, a.y);
    second = ptx::pack<kElement>(b.x, b.y);
  }
  ptx::sync_named<kWorkerThreads>(kWorkerBarrier);
}

// Eight workers share a row.
FULMEN_INLINE void scale_tails(const Parameters& p, const Piece& piece, QueryTile& q) {
  const Span chunks{p.kv.k.dim / 8, (p.kv.k.dim + p.kv.k_tail.dim) / 8};
  const float scale = p.reading.tail_scale;
  ROLLED
  for (int row = worker_index() / 8; row < piece.rows; row += kWorkerThreads / 8) {
    ROLLED
    for (int chunk = chunks.begin + worker_index() % 8; chunk < chunks.end; chunk += 8) {
      uint32_t* words = words_of(q, row, chunk);
      UNROLLED
      for (int n = 0; n < 4; ++n) {
        const float2 x = ptx::unpack<kElement>(words[n]);
        words[n] = ptx::pack<kElement>(x.x * scale, x.y * scale);
      }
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
