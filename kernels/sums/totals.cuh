// What a block does with its tiles of P or dS. Each sum has one owner and a fixed order.
#pragma once

#include "sums/steps.cuh"
#include "sums/target.cuh"

namespace fulmen::sums {

// A warp has kBands bands of 16 queries, and 64 keys.
constexpr int kThreads = kConfig.threads();
constexpr int kBands = kSide / 64;
constexpr int kWarpKeys = 64;
// A wgmma gives each of its four warps one band of its 64 rows.
constexpr int kBandStride = kConfig.wgmma ? 64 : portable::kBandRows;
using Scores = Accumulator<kWarpKeys>;

FULMEN_INLINE int warp_query() {
  return static_cast<int>(threadIdx.x / 32 % 4) * (kConfig.wgmma ? 1 : kBands) *
         portable::kBandRows;
}
FULMEN_INLINE int warp_key() { return static_cast<int>(threadIdx.x / 128) * kWarpKeys; }

// A block's tile in shared memory. The padding puts a warp's rows in different banks.
struct alignas(16) Square {
  float x[kSide][kSide + 8];

  FULMEN_INLINE void write(const Scores (&bands)[kBands]) {
    UNROLLED
    for (int i = 0; i < kBands * Scores::kSize; i += 2) {
      const int band = i / Scores::kSize;
      const float* pair = &bands[band].x[i % Scores::kSize];
      float& first = x[warp_query() + band * kBandStride + row_in_warp(i / 2 % 2)]
                      [warp_key() + column_in_warp(i % Scores::kSize / 4 * 2)];
      reinterpret_cast<float2&>(first) = {pair[0], pair[1]};
    }
  }
};

// The whole block calls it, when nothing else uses `square`.
FULMEN_INLINE void store_tile(const ScoreParameters& p, const Job& job, Square& square,
                              const Scores (&sums)[kBands]) {
  const int thread = static_cast<int>(threadIdx.x);
  square.write(sums);
  __syncthreads();
  // A summed axis folds onto its first row or column.
  if (p.axes[kQueries].is_summed) {
    if (thread < kSide) {
      float sum = 0.0F;
      for (const auto& row : square.x) sum += row[thread];
      square.x[0][thread] = sum;
    }
    __syncthreads();
  }
  if (p.axes[kKeys].is_summed) {
    if (thread < kSide) {
      float sum = 0.0F;
      for (int n = 0; n < kSide; ++n) sum += square.x[thread][(thread + n) % kSide];
      square.x[thread][0] = sum;
    }
    __syncthreads();
  }
  const int32_t first_query = job.kept(p, kQueries) * kSide;
  const int32_t key = job.kept(p, kKeys) * kSide + thread % kSide;
  const int rows =
      key < p.to.extents[kKeys] ? lesser(p.to.extents[kQueries] - first_query, kSide) : 0;
  const int64_t top =
      offset_in(p.to, job.part, job.kept(p, kSequences), job.kept(p, kHeads), first_query, key);
  for (int row = thread / kSide; row < rows; row += kThreads / kSide) {
    store(p.to, top + row * p.to.strides[kQueries], square.x[row][thread % kSide]);
  }
}

// A block's run of the table. The whole block calls each function, with barriers in between.
struct TableRun {
  // A thread's share of the scores that are clamped to the first entry and to the last.
  struct Ends {
    float first;
    float last;
  };

  Square square;
  float entries[kTableRun];

  FULMEN_INLINE void clear() {
    for (int n = static_cast<int>(threadIdx.x); n < kTableRun; n += kThreads) entries[n] = 0.0F;
  }

  // Each thread takes one diagonal of the tile.
  FULMEN_INLINE void add(const ScoreParameters& p, const Job& job, const Step& step,
                         const Scores (&tile)[kBands], Ends& ends) {
    square.write(tile);
    __syncthreads();
    const int distance = static_cast<int>(threadIdx.x) - kSide;
    float sum = 0.0F;
    UNROLLED
    for (int query = 0; query < kSide; ++query) {
      if (Span{0, kSide}.contains(query - distance)) sum += square.x[query][query - distance];
    }
    const int32_t entry = step.entry + distance;
    if (entry <= 0) {
      ends.first += sum;
    } else if (entry >= last_entry(p)) {
      ends.last += sum;
    } else if (Span{0, kTableRun}.contains(entry - job.first_entry)) {
      entries[entry - job.first_entry] += sum;
    }
  }

  FULMEN_INLINE void finish(const ScoreParameters& p, const Job& job, const Ends& ends) {
    const int thread = static_cast<int>(threadIdx.x);
    square.x[thread / kSide][thread % kSide] = ends.first;
    square.x[2 + thread / kSide][thread % kSide] = ends.last;
    __syncthreads();
    const auto total = [&](int row) {
      float sum = 0.0F;
      for (int n = 0; n < kSide; ++n) sum += square.x[row][n] + square.x[row + 1][n];
      return sum;
    };
    ROLLED
    for (int n = thread; n < kTableRun && job.first_entry + n <= last_entry(p); n += kThreads) {
      const int32_t entry = job.first_entry + n;
      float sum = entries[n];
      if (entry == 0) sum += total(0);
      if (entry == last_entry(p)) sum += total(2);
      store(p.to, offset_in(p.to, job.part, job.kept(p, kSequences), job.kept(p, kHeads), 0, entry),
            sum);
    }
  }
};

}  // namespace fulmen::sums
