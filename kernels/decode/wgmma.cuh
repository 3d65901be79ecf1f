// The Hopper kernel for latent attention with many rows, for the Config named kConfig.
// docs/decode.md has its design.
//
// 64 rows of output fill half the registers, so two warpgroups each hold half of the columns. The
// first also computes the weights, and hands them to the second.
#pragma once

#include "decode/chores.cuh"
#include "decode/head_start.cuh"
#include "decode/merge.cuh"
#include "decode/scores.cuh"
#include "hopper/mma.cuh"

namespace fulmen::decode {

constexpr int kLoaderRegisters = 96;
constexpr int kWeigherRegisters = 224;
constexpr int kOtherRegisters = 184;
constexpr int kHalf = kValueDim / 2;
static_assert(kConfig.latent && kConfig.codes == Codes::kNone && kRows == 64);

constexpr int kSteps = kKeyTile / 16;

// What each thread of the first warpgroup tells the same thread of the second: a tile's weights
// with the factors for the sums so far or, after the last tile, its rows' totals.
union Message {
  struct {
    uint4 weights[kSteps][128];
    float2 factors[128];
  } tile;
  RowTotal totals[2][128];
};

struct Mailbox {
  Message messages[1];
  Gates<1> gates;
};

using Memory = Shared<Mailbox>;

// What is not inlined lies behind the kernel's own code. ptxas cannot share a function between
// warpgroups with different numbers of registers, hence the parameter.
template <bool kWeighs>
FULMEN_NOINLINE void merge(const Parameters& p, const Piece& piece, bool& is_last) {
  Merger merger(p, piece, is_last);
  merger.finish(merger.climb());
}

FULMEN_NOINLINE void tidy(const Parameters& p, int warp) { do_chores(p, warp); }

template <bool kWeighs>
class Worker {
 public:
  FULMEN_INLINE Worker(const Parameters& p, Memory& shared, int warp)
      : p_(p),
        shared_(shared),
        stages_(shared.stages, shared.stage_gates),
        queries_(shared.queries, shared.query_gates),
        messages_(shared.handed.messages, shared.handed.gates),
        band_(warp) {}

  FULMEN_INLINE void attend(const Piece& piece) {
    RowTotal totals[2];
    o_.clear();
    if constexpr (kWeighs) {
      weigh(piece, totals);
    } else {
      follow(piece, totals);
    }
    Merger merger(p_, piece, shared_.is_last);
    if (merger.is_at_root()) {
      !kConfig.lean&& p_.wide ? write_output<float>(piece, totals)
                              : write_output<uint16_t>(piece, totals);
    }
    if (ptx::any(!merger.is_at_root())) {  // As an else, it would lie ahead of the output.
      write_partial(piece, totals, merger.slot());
      merge<kWeighs>(p_, piece, shared_.is_last);
    }
  }

 private:
  static constexpr int kFirstColumn = kWeighs ? 0 : kHalf;
  using WholeTile = hopper::Tile<64, kConfig.qk_dim>;

  FULMEN_INLINE static uint32_t thread() { return threadIdx.x % 128; }

  // cp.async writes through another proxy than the one that wgmma reads through.
  FULMEN_INLINE const Stage& acquire_stage(bool is_boxed) const {
    const Stage& stage = stages_.acquire();
    if (!is_boxed) ptx::publish_to_async_proxy();
    return stage;
  }

  FULMEN_INLINE void weigh(const Piece& piece, RowTotal (&totals)[2]) {
    const Scorer scorer(p_, piece, band_);
    Softmax softmax;
    softmax.reset();
    const auto& q = reinterpret_cast<const WholeTile&>(queries_.acquire());
    ptx::publish_to_async_proxy();
    int32_t key = ptx::uniform(piece.keys.begin);
    const int32_t copied = ptx::uniform(tiles_of(piece.keys) - piece.boxed_tiles);
    ROLLED
    for (int32_t left = ptx::uniform(tiles_of(piece.keys)); left > 0; --left, key += kKeyTile) {
      const Stage& stage = acquire_stage(left > copied);
      Accumulator<kKeyTile> s;
      hopper::start_product_with_transpose<kElement>(s, q, 0,
                                                     reinterpret_cast<const WholeTile&>(stage));
      hopper::finish<0>(s);
      if (left == 1) queries_.release();
      scorer.apply(s, key);
      const auto exponent = softmax.settle<false>(s, scorer.scale());
      float factors[2] = {1.0F, 1.0F};
      softmax.rescale(o_, factors);
      auto& tile = messages_.claim().tile;
      tile.factors[thread()] = {factors[0], factors[1]};
      hopper::pin(o_);
      // The tensor cores start on the first step while the later ones are exponentiated.
      Operand<16> weights[kSteps];
      UNROLLED
      for (int step = 0; step < kSteps; ++step) {
        auto& scores = reinterpret_cast<Accumulator<16>&>(s.x[8 * step]);
        softmax.exponentiate(scores, exponent);
        weights[step] = narrow<kElement>(scores);
        const uint32_t* x = weights[step].x;
        tile.weights[step][thread()] = {x[0], x[1], x[2], x[3]};
        if (step == 0) start_steps<0, 1>(weights, stage);
      }
      messages_.publish();
      start_steps<1, kSteps>(weights, stage);
      finish_steps();
    }
    Message& message = messages_.claim();
    UNROLLED
    for (int row = 0; row < 2; ++row) {
      message.totals[row][thread()] = totals[row] = softmax.total(row, scorer.scale());
    }
    messages_.publish();
  }

  FULMEN_INLINE void follow(const Piece& piece, RowTotal (&totals)[2]) {
    const int32_t copied = ptx::uniform(tiles_of(piece.keys) - piece.boxed_tiles);
    ROLLED
    for (int32_t left = ptx::uniform(tiles_of(piece.keys)); left > 0; --left) {
      const Stage& stage = acquire_stage(left > copied);
      const auto& tile = messages_.acquire().tile;
      Operand<16> weights[kSteps];
      UNROLLED
      for (int step = 0; step < kSteps; ++step) {
        const uint4 x = tile.weights[step][thread()];
        weights[step] = {{x.x, x.y, x.z, x.w}};
      }
      const float2 factors = tile.factors[thread()];
      if (ptx::any(factors.x != 1.0F || factors.y != 1.0F)) o_.scale_rows({factors.x, factors.y});
      ptx::sync_warp();
      messages_.release();
      hopper::pin(o_);
      start_steps<0, kSteps>(weights, stage);
      finish_steps();
    }
    const Message& message = messages_.acquire();
    UNROLLED
    for (int row = 0; row < 2; ++row) totals[row] = message.totals[row][thread()];
    ptx::sync_warp();
    messages_.release();
  }

  // O += P V, for the steps of 16 keys from kBegin up to kEnd.
  template <int kBegin, int kEnd>
  FULMEN_INLINE void start_steps(Operand<16> (&weights)[kSteps], const Stage& stage) {
    using hopper::kRowUnits;
    const uint32_t units =
        hopper::units_of(stage.slabs[kFirstColumn / 64]) + (kKeyTile * kRowUnits << 16);
    UNROLLED
    for (int step = kBegin; step < kEnd; ++step) hopper::pin(weights[step]);
    ptx::fence_mma();
    UNROLLED
    for (int step = kBegin; step < kEnd; ++step) {
      ptx::mma_registers<kElement>(o_.x, weights[step].x,
                                   ptx::descriptor(units + step * 16 * kRowUnits));
    }
  }
  FULMEN_INLINE void finish_steps() {
    ptx::commit_mma();
    hopper::finish<0>(o_);
    stages_.release();
  }

  FULMEN_INLINE int number_of(int row) const { return band_ * kBandRows + row_in_warp(row); }

  template <class T>
  FULMEN_INLINE void write_output(const Piece& piece, const RowTotal (&totals)[2]) {
    UNROLLED
    for (int row = 0; row < 2; ++row) {
      const Output output(p_, piece, number_of(row), totals[row]);
      const bool exists = number_of(row) < piece.rows;
      // A slab at a time, since there are no registers for a rounded copy of the whole.
      UNROLLED
      for (int first = 0; first < kHalf; first += 64) {
        Accumulator<64> slab;
        UNROLLED
        for (int i = 0; i < slab.kSize; ++i) slab.x[i] = output.normalised(o_.x[first / 2 + i]);
        const int column = kFirstColumn + first;
        const int columns = exists ? p_.out.dim - column : 0;
        if constexpr (sizeof(T) == 4) {
          store_row(output.start<T>() + column, columns, slab, row);
        } else {
          store_row(output.start<T>() + column, columns, narrow<kElement>(slab), row);
        }
      }
      if (kWeighs && exists && ptx::lane() % 4 == 0) output.write_statistics();
    }
  }

  FULMEN_INLINE void write_partial(const Piece& piece, const RowTotal (&totals)[2],
                                   PartialRow* slot) {
    // The last unit's partial results may still be being read.
    ptx::sync_named<kWorkerThreads>(kWorkerBarrier);
    UNROLLED
    for (int row = 0; row < 2; ++row) {
      if (number_of(row) >= piece.rows) continue;
      PartialRow& to = slot[number_of(row)];
      store_row(to.sums + kFirstColumn, kHalf, o_, row);
      if (kWeighs && ptx::lane() % 4 == 0) to.set_total(totals[row]);
    }
  }

  const Parameters& p_;
  Memory& shared_;
  Ring<Stage, kConfig.stages> stages_;
  Ring<QueryTile, kConfig.query_stages> queries_;
  Ring<Message, 1> messages_;
  int band_;

  Accumulator<kHalf> o_;
};

template <bool kWeighs>
FULMEN_INLINE void work(const Parameters& p, Memory& shared, int warp) {
  if (threadIdx.x == kLoaderThreads) shared.handed.gates.initialize(4, 4);
  shared.start();
  if constexpr (kWeighs) {
    fetch_likely_rows(p, warp);
  } else if (has_chores(p)) {
    tidy(p, warp);
  }
  Worker<kWeighs> worker(p, shared, warp);
  shared.for_each_piece([&](const Piece& piece) { worker.attend(piece); });
}

extern "C" __global__ __launch_bounds__(kConfig.threads(), 1) void fulmen_decode(
    const __grid_constant__ Parameters p) {
  auto& shared = ptx::dynamic_shared<Memory>();
  const int warp = ptx::warp();
  if (warp >= 8) {  // ptxas lays these out from last to first.
    ptx::grow_registers<kOtherRegisters>();
    work<false>(p, shared, warp - 8);
  } else if (warp >= 4) {
    ptx::grow_registers<kWeigherRegisters>();
    work<true>(p, shared, warp - 4);
  } else {
    ptx::shrink_registers<kLoaderRegisters>();
    Loader(p, shared).run();
  }
}

}  // namespace fulmen::decode
