// The Hopper backward kernel for heads wider than 256, for the BackwardConfig named kConfig.
// docs/hopper-wide.md has its design.
//
// A block sums one tile of dK, dV or dQ in its registers. For all three, one warpgroup computes S
// and the other dP with keys as rows, and then each takes every second slab of the sum.
#pragma once

#include "hopper/backward_scores.cuh"
#include "hopper/wide_loader.cuh"

namespace fulmen::hopper::backward {

constexpr int kLoaderRegisters = 48;
constexpr int kWeigherRegisters = 240;  // The hooks are all in warpgroup 0.
constexpr int kOtherRegisters = 216;

// The n-th run of columns of a tile, as a tile.
template <class Narrow, int kColumns>
FULMEN_INLINE const Narrow& columns_of(const Tile<kWideTile, kColumns>& tile, int n) {
  return reinterpret_cast<const Narrow*>(&tile)[n];
}

// A ring that holds one whole tile, so that the place of each part is a constant.
struct Parts {
  Part (&slots)[kParts];
  Gates<kParts>& gates;
  uint32_t tiles = 0;  // That have gone through it.

  FULMEN_INLINE Ring<Part, kParts> operator[](int n) const {
    return {slots, gates, tiles * kParts + n};
  }
  FULMEN_INLINE void release() const {
    UNROLLED
    for (int n = 0; n < kParts; ++n) (*this)[n].release();
  }
};

// Warpgroup 0 computes S and P, and warpgroup 1 dP and dS.
//
// Only one of them reads each tile in `second`. The other cannot take an older phase of its
// barriers for the one that it wants, since the two meet at the scores after each such read.
template <int kGroup>
class Consumer {
 public:
  FULMEN_INLINE Consumer(const BackwardParameters& p, Shared& shared, int warp)
      : p_(p),
        shared_(shared),
        first_(shared.first, shared.first_gates),
        second_{shared.second, shared.second_gates},
        held_{shared.held, shared.held_gates},
        passing_(shared.passing, shared.passing_gates),
        scores_(shared.scores, shared.score_gates),
        steps_(shared.steps, shared.step_gates),
        warp_row_(warp * kWarpRows) {}

  FULMEN_INLINE void run() {
    for_each_item(shared_.queue, [&](const Item& item) {
      gradient_ = static_cast<Gradient>(ptx::uniform(static_cast<int>(item.gradient)));
      const int steps = ptx::uniform(item.steps);
      UNROLLED
      for (int n = 0; n < kParts; ++n) sums_[n].clear();
      ROLLED
      for (int step = 0; step < steps; ++step) take_step(item);
      if (kGroup == 0 && steps > 0) first_.release();
      if (!is_dv() && steps > 0) {
        if constexpr (kGroup == 1) second_.release();
        ++second_.tiles;
      }
      if (ptx::any(item.parts == 1) || add_other_parts(item)) write_sums(item);
    });
  }

 private:
  FULMEN_INLINE bool is_dv() const { return gradient_ == Gradient::kValues; }
  FULMEN_INLINE bool is_dq() const { return gradient_ == Gradient::kQueries; }

  FULMEN_INLINE void take_step(const Item& item) {
    const Step& step = steps_.acquire();
    if constexpr (kGroup == 0) {
      write_weights(item, step);
    } else if (!is_dv()) {
      write_score_gradients(step);
    }
    const Slab& scores = scores_.acquire();
    if (is_dv()) {
      ++second_.tiles;
    } else {
      ptx::sync_named<2 * kGroupThreads>(1);
    }
    NarrowScores left =
        is_dq() ? read_rows<true>(scores, warp_row_) : read_rows<false>(scores, warp_row_);
    ptx::sync_warp();
    scores_.release();
    steps_.release();
    add_to_sums(left);
  }

  template <class Tile>
  FULMEN_INLINE void start_scores(Scores& s, const Tile& own, const Tile& other) const {
    start_product_with_transpose<kElement, true>(s, is_dq() ? other : own, 0,
                                                 is_dq() ? own : other);
  }

  FULMEN_INLINE void write_weights(const Item& item, const Step& step) {
    const WholeTile& own = first_.acquire();
    const Parts other = is_dv() ? second_ : held_;
    Scores s{};
    pin(s);
    UNROLLED
    for (int n = 0; n < kParts; ++n) start_scores(s, columns_of<Part>(own, n), other[n].acquire());
    finish<0>(s);
    if (is_dv()) second_.release();

    Weigher weigher(p_, item, step, step.record, ptx::uniform(step.first_key), warp_row_);
    const RecordHeader& header = step.record.header;
    const bool is_full = kFeatures.mapped && is_full_in_map(p_, item.place(header.head),
                                                            header.first_query, step.first_key);
    const Weights p = weigher.finish_and_weigh(s, weigher.look_up(is_full));
    NarrowScores sent;
    UNROLLED
    for (int i = 0; i < sent.kSize; ++i) {
      sent.x[i] = kTwoWeights && !is_dv() ? p.for_scores.x[i] : p.for_values.x[i];
    }
    Ring writer = scores_;
    write_rows<false>(writer.claim(), warp_row_, sent);
    writer.publish();
  }

  // So few slabs pass at a time that each is given back before the next is waited for.
  FULMEN_INLINE void write_score_gradients(const Step& step) {
    Scores dp{};
    UNROLLED
    for (int n = 0; n < WholeTile::kSlabs; ++n) {
      const Part& own = second_[n / 2].acquire();
      pin(dp);
      start_scores(dp, columns_of<Slab>(own, n % 2), passing_.acquire());
      finish<0>(dp);
      passing_.release();
    }
    Slab& scores = scores_.acquire();
    const NarrowScores ds =
        to_score_gradients(p_, read_rows<false>(scores, warp_row_), dp, step.record);
    ptx::sync_warp();
    write_rows<false>(scores, warp_row_, ds);
  }

  FULMEN_INLINE void add_to_sums(NarrowScores& left) {
    pin(left), pin_sums();
    UNROLLED
    for (int n = 0; n < kParts; ++n) {
      start_update<kElement>(sums_[n], left, columns_of<Slab>(held_[n].acquire(), kGroup));
      if (n == 0) continue;
      ptx::wait_for_mma<1>();
      held_[n - 1].release();
    }
    ptx::wait_for_mma<0>();
    pin_sums();
    held_[kParts - 1].release();
    ++held_.tiles;
  }

  FULMEN_INLINE void pin_sums() {
    UNROLLED
    for (int n = 0; n < kParts; ++n) pin(sums_[n]);
  }

  // Returns whether that gave the totals.
  FULMEN_INLINE bool add_other_parts(const Item& item) {
    const PartSums<kWideDim> sums(p_, item, item.parts, ptx::warp() - 4, warp_row_);
    UNROLLED
    for (int n = 0; n < kParts; ++n) sums.add(sums_[n], (2 * n + kGroup) * kSlabColumns);
    return sums.finish();
  }

  FULMEN_INLINE void write_sums(const Item& item) {
    const Rows& to = is_dq() ? p_.dq : is_dv() ? p_.wide_dv : p_.wide_dk;
    const float dv_scale = kFeatures.has_dropout() ? p_.features.dropout.scale : 1.0F;
    const float scale = is_dv() ? dv_scale : p_.scale;
    Place<kPacked> place = item.own(p_);
    place.token += warp_row_;
    UNROLLED
    for (int n = 0; n < kParts; ++n) {
      place.column = (2 * n + kGroup) * kSlabColumns;
      sums_[n].scale_rows({scale, scale});
      if constexpr (kFeatures.wide) {
        store_rows<float>(to, place, sums_[n]);
      } else {
        store_rows<uint16_t>(to, place, narrow<kElement>(sums_[n]));
      }
    }
  }

  const BackwardParameters& p_;
  Shared& shared_;
  Ring<WholeTile, 1> first_;
  Parts second_;
  Parts held_;
  Ring<Slab, kPassingSlabs> passing_;
  Ring<Slab, 1> scores_;
  Ring<Step, 2> steps_;
  int warp_row_;

  Gradient gradient_;
  Accumulator<kSlabColumns> sums_[kParts];
};

extern "C" __global__ __launch_bounds__(kWideThreads, 1) void fulmen_backward_wide(
    const __grid_constant__ WideParameters p) {
  auto& shared = ptx::dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    shared.first_gates.initialize(1, 4);
    shared.second_gates.initialize(1, 4);
    shared.held_gates.initialize(1, 8);
    shared.passing_gates.initialize(1, 4);
    shared.score_gates.initialize(4, 8);
    shared.step_gates.initialize(1, 8);
    shared.queue.initialize(2 + 8);
  }
  ptx::publish_barriers();
  ptx::wait_for_earlier_kernels();
  ptx::let_next_kernel_start();

  const int warp = ptx::warp();
  if (warp < 4) {
    ptx::shrink_registers<kLoaderRegisters>();
    if (warp == 0) schedule(p, shared);
    if (warp == 1) load_held(p.common, shared);
    if (warp == 2) load_others(p.common, shared);
  } else if (warp < 8) {
    ptx::grow_registers<kWeigherRegisters>();
    Consumer<0>(p.common, shared, warp - 4).run();
  } else {
    ptx::grow_registers<kOtherRegisters>();
    Consumer<1>(p.common, shared, warp - 8).run();
  }
}

}  // namespace fulmen::hopper::backward
