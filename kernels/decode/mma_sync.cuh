// The decode kernel for sm_80 and later, for the Config named kConfig. docs/decode.md has its
// design.
//
// Four warps work on each tile. Each takes a band of rows, a slice of the keys and a slice of V's
// columns, and they meet only at the end of a piece.
#pragma once

#include "decode/chores.cuh"
#include "decode/head_start.cuh"
#include "decode/merge.cuh"
#include "decode/products.cuh"
#include "decode/scores.cuh"

namespace fulmen::decode {

constexpr int kKeySlices = kConfig.key_slices;
constexpr int kSliceKeys = kKeyTile / kKeySlices;
constexpr int kSliceColumns = kValueDim * kConfig.bands * kKeySlices / 4;

using Memory = Shared<PartialRow[kKeySlices][kRows]>;

class Worker {
 public:
  FULMEN_INLINE Worker(const Parameters& p, Memory& shared, int warp)
      : p_(p),
        shared_(shared),
        stages_(shared.stages, shared.stage_gates),
        queries_(shared.queries, shared.query_gates),
        band_(warp % kConfig.bands),
        slice_(warp / kConfig.bands % kKeySlices),
        first_column_(warp / kConfig.bands / kKeySlices * kSliceColumns) {}

  FULMEN_INLINE void attend(const Piece& piece) {
    const Scorer scorer(p_, piece, band_);
    softmax_.reset();
    o_.clear();
    const QueryTile& q = queries_.acquire();
    int32_t key = piece.keys.begin + slice_ * kSliceKeys;
    ROLLED
    for (int32_t left = ptx::uniform(tiles_of(piece.keys)); left > 0; --left, key += kKeyTile) {
      const Stage& stage = stages_.acquire();
      auto s = products_of<kSliceKeys>(q, band_ * kBandRows, stage, slice_ * kSliceKeys);
      scorer.apply(s, key);
      softmax_.absorb<false>(s, scorer.scale());
      softmax_.rescale(o_);
      add_values(o_, narrow<kElement>(s), stage, slice_ * kSliceKeys, first_column_);
      ptx::sync_warp();
      stages_.release();
    }
    queries_.release();
    hand_over(piece, scorer.scale());
    Merger(p_, piece, shared_.is_last).finish({shared_.handed[0], kRows, kKeySlices});
  }

 private:
  FULMEN_INLINE void hand_over(const Piece& piece, float scale) {
    // The last piece's partial results may still be being read.
    ptx::sync_named<kWorkerThreads>(kWorkerBarrier);
    UNROLLED
    for (int row = 0; row < 2; ++row) {
      const int number = band_ * kBandRows + row_in_warp(row);
      const RowTotal total = softmax_.total(row, scale);
      if (number >= piece.rows) continue;
      PartialRow& to = shared_.handed[slice_][number];
      store_sums(to.sums + first_column_, o_, row);
      if (first_column_ == 0 && ptx::lane() % 4 == 0) to.total = total;
    }
    ptx::sync_named<kWorkerThreads>(kWorkerBarrier);
  }

  const Parameters& p_;
  Memory& shared_;
  Ring<Stage, kConfig.stages> stages_;
  Ring<QueryTile, kConfig.query_stages> queries_;
  int band_;
  int slice_;
  int first_column_;

  Softmax softmax_;
  Accumulator<kSliceColumns> o_;
};

extern "C" __global__ __launch_bounds__(kConfig.threads(), 1) void fulmen_decode(
    const __grid_constant__ Parameters p) {
  auto& shared = ptx::dynamic_shared<Memory>();
  const int warp = ptx::warp();
  if (warp >= 4) {  // ptxas lays out the loader first.
    shared.start();
    fetch_likely_rows(p, warp - 4);
    do_chores(p, warp - 4);
    Worker worker(p, shared, warp - 4);
    shared.for_each_piece([&](const Piece& piece) { worker.attend(piece); });
  } else {
    Loader(p, shared).run();
  }
}

}  // namespace fulmen::decode
