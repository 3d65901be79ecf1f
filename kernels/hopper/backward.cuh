// The main Hopper backward kernel, for the BackwardConfig named kConfig. docs/hopper.md has its
// design.
//
// A block keeps one tile of K and V in shared memory and its dK and dV in registers, and streams
// tiles of Q and dO past them. Scores are computed transposed, with keys as rows, so P and dS are
// born as left operands for dV and dK. dQ takes dS from shared memory and is added to global sums.
#pragma once

#include "hopper/backward_courier.cuh"
#include "hopper/backward_scores.cuh"

namespace fulmen::hopper::backward {

constexpr bool kSplit = kRoles == Roles::kSplit;
// At S and its exponentials. It gains up to 3%, but loses with dropout and in long walks at head
// dim 64.
constexpr bool kTakeTurns = !kSplit && !kFeatures.has_dropout() && (kInLine || kQueryTile == 64);
constexpr int kUpdateParts = kConfig.qk_dim == 256 ? 2 : 1;
constexpr int kLoaderRegisters = kSharedDq ? 24 : 32;
constexpr int kDqRegisters = kTwins && kTwinPieces == 2 ? 96 : 64;
constexpr int kConsumerRegisters = kSharedDq ? 240 : (512 - kLoaderRegisters - kDqRegisters) / 2;

// A warpgroup that owns dV, dK or both, of 64 keys.
template <bool kDv, bool kDk>
class Consumer {
 public:
  FULMEN_INLINE Consumer(const BackwardParameters& p, Shared& shared, int warp)
      : p_(p),
        shared_(shared),
        keys_(shared.k, shared.k_gates),
        values_(shared.v, shared.v_gates),
        queries_(shared.queries, shared.query_gates),
        scores_(shared.ds, shared.ds_gates),
        weights_(shared.ds, shared.weight_gates),
        adder_(p, shared, kSharedDq ? warp : 0),
        turns_(kSplit ? 0 : 1 - warp / 4),  // The upper keys may end early, so they go first.
        warp_row_(warp * kWarpRows) {}

  FULMEN_INLINE void run() {
    for_each_item(shared_.queue, [&](const Item& item) {
      if constexpr (kDv) dv_.clear();
      if constexpr (kDk) dk_.clear();
      first_key_ = ptx::uniform(item.first_key) + group_row();
      const int steps = ptx::uniform(item.steps);
      if constexpr (kDv) keys_.acquire();
      if constexpr (kDk) values_.acquire();

      const int idle = !kSplit && group_row() > 0 ? ptx::uniform(item.half_steps) : 0;

      // Shared pieces of dQ lag by a step, so that neither warpgroup waits for the other's dS.
      ROLLED
      for (int left = steps - 1; left >= 0; --left) {
        if (left < idle) {
          skip_step(left == 0);
        } else {
          take_step(item, left == 0);
        }
        if (kSharedDq && left < steps - 1) add_dq(item);
      }
      if constexpr (kDk) values_.advance(), values_.release_last(steps == 0);
      if (kSharedDq && steps > 0) add_dq(item);
      if constexpr (kDv) keys_.release();
      write_gradients(item);
    });
  }

 private:
  FULMEN_INLINE int group_row() const { return warp_row_ & -kGroupRows; }

  FULMEN_INLINE void add_dq(const Item& item) {
    adder_.add(item, keys_.slot(), [] {});
  }

  FULMEN_INLINE void skip_step(bool is_final) {
    queries_.acquire();
    turns_.take(), turns_.pass();
    values_.ahead().release_last(is_final);
    release_queries();
    send_score_gradients(NarrowScores{});
  }

  FULMEN_INLINE void release_queries() { kTwins ? release_to_twins(queries_) : queries_.release(); }

  FULMEN_INLINE void take_step(const Item& item, bool is_final) {
    const QueryStage& stage = queries_.acquire();
    const RecordFront& record = shared_.records[queries_.stage()];
    Weights p;
    Scores dp;

    if constexpr (kDv) {
      const bool is_full = (shared_.full_cells[queries_.stage()] >> group_row() / kCell & 1) != 0;
      const Lookups found =
          Weigher(p_, item, stage, record, first_key_, warp_row_).look_up(is_full);
      turns_.take();
      Scores s;
      start_product_with_transpose<kElement>(s, keys_.slot(), group_row(), stage.q);
      p = Weigher(p_, item, stage, record, first_key_, warp_row_).finish_and_weigh(s, found);
      if constexpr (!kLateValues) pin(p.for_values);
      pin(dv_);
      if constexpr (kTwoWeights) {
        pin(p.for_scores);
      } else {
        p.for_scores = p.for_values;
      }
    }
    turns_.pass();
    if constexpr (kDk) {
      start_product_with_transpose<kElement>(dp, values_.slot(), group_row(), stage.dout);
    }
    const auto start_dv = [&] {
      start_update<kElement, kUpdateParts>(dv_, p.for_values, stage.dout);
    };
    if constexpr (kDv && !kLateValues) start_dv();
    if constexpr (!kDk) send_weights(p.for_scores);
    if constexpr (!kDv) p.for_scores = receive_weights();

    if constexpr (kDk) {
      finish<kDv && !kLateValues ? 1 : 0>(dp);
      values_.ahead().release_last(is_final);
      NarrowScores ds = to_score_gradients(p_, p.for_scores, dp, record);
      pin(ds), pin(dk_);
      if constexpr (kLateValues) {
        p.for_values = only_kept(p.for_scores);
        pin(p.for_values);
        start_dv();
      }
      start_update<kElement, kUpdateParts>(dk_, ds, stage.q);
      send_score_gradients(ds);
    }
    ptx::wait_for_mma<0>();
    if constexpr (kDk) pin(dk_);
    if constexpr (kDv) pin(dv_);
    release_queries();
  }

  FULMEN_INLINE void send_weights(const NarrowScores& p) {
    write_rows<false>(scores_.claim().own(), warp_row_, p);
    scores_.advance();
    weights_.publish();
  }

  FULMEN_INLINE NarrowScores receive_weights() {
    const NarrowScores p = read_rows<false>(weights_.acquire().own(), warp_row_);
    ptx::sync_warp();
    weights_.advance();
    return p;
  }

  // With split roles, whoever sent P has claimed the stage.
  FULMEN_INLINE void send_score_gradients(const NarrowScores& ds) {
    ScoreStage& stage = kSplit ? scores_.slot() : scores_.claim();
    write_rows(stage.own(), warp_row_, ds);
    if constexpr (!kTwins) return scores_.publish();
    constexpr uint32_t kBytes = kWarpRows * sizeof(stage.own().slabs[0][0]);
    ptx::sync_warp();
    if (ptx::elect()) {
      ptx::copy_to_block(stage.from_twin().slabs[0][warp_row_], stage.own().slabs[0][warp_row_],
                         kBytes, scores_.full(), twin_rank() ^ 1);
      ptx::arrive_expecting(scores_.full(), kBytes);
    }
    scores_.advance();
  }

  // Returns whether that gave the totals.
  FULMEN_INLINE bool add_other_parts(const Item& item) {
    const PartSums<kConfig.qk_dim + kConfig.v_dim> sums(p_, item, p_.split.parts(), ptx::warp() - 4,
                                                        warp_row_);
    if constexpr (kDk) sums.add(dk_, 0);
    if constexpr (kDv) sums.add(dv_, kConfig.qk_dim);
    return sums.finish();
  }

  // dK leaves through the Q part of a blank stage, and dV through the dO part.
  FULMEN_INLINE void write_gradients(const Item& item) {
    const Place<kPacked> place{item.keys, item.kv_head, item.first_key + warp_row_};
    const bool has_totals = ptx::any(item.split_tile < 0) || add_other_parts(item);
    const int row = warp_row_ % kQueryTile;
    ROLLED
    for (int blank = 0; blank < kBlankStages; ++blank) {
      QueryStage& stage = queries_.acquire();
      if (has_totals && kBlankStages - 1 - blank == warp_row_ / kQueryTile) {
        const auto store = [&]([[maybe_unused]] const TensorMap& map,
                               [[maybe_unused]] const Rows& wide, [[maybe_unused]] auto& staging,
                               auto& sums) {
          if constexpr (kFeatures.wide) {
            store_rows<float>(wide, place, sums);
          } else {
            start_store(map, place.in(p_), staging, row, narrow<kElement>(sums));
          }
        };
        if constexpr (kDv) {
          const float scale = p_.features.dropout.scale;
          if constexpr (kFeatures.has_dropout()) dv_.scale_rows({scale, scale});
          store(p_.dv, p_.wide_dv, stage.dout, dv_);
        }
        if constexpr (kDk) {
          dk_.scale_rows({p_.scale, p_.scale});
          store(p_.dk, p_.wide_dk, stage.q, dk_);
        }
        wait_for_stores();
      }
      release_queries();
    }
  }

  const BackwardParameters& p_;
  Shared& shared_;
  Ring<KeyTile, kConfig.k_stages> keys_;
  Ring<ValueTile, kConfig.v_stages> values_;
  Ring<QueryStage, kConfig.q_stages> queries_;
  Ring<ScoreStage, kConfig.ds_stages> scores_;
  Ring<ScoreStage, kConfig.ds_stages> weights_;  // The same stages, while they hold P.
  DqAdder adder_;
  Turns<kTakeTurns ? 2 : 1> turns_;
  int warp_row_;

  int first_key_;  // Of the warpgroup.
  Accumulator<kConfig.qk_dim> dk_;
  Accumulator<kConfig.v_dim> dv_;
};

extern "C" __global__ __launch_bounds__(kConfig.threads(), 1) void fulmen_backward(
    const __grid_constant__ BackwardParameters p) {
  auto& shared = ptx::dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    constexpr int kKeyWarps = kKeyTile / kWarpRows;
    constexpr int kDqWarps = kSharedDq ? 0 : 4;  // That do nothing else.
    shared.k_gates.initialize(1, kKeyWarps + kDqWarps);
    shared.v_gates.initialize(1, kKeyWarps);
    shared.query_gates.initialize(1, kConsumerWarps * kConfig.blocks);
    shared.ds_gates.initialize(kKeyWarps, 4 * kDqGroups * kConfig.blocks);
    shared.weight_gates.initialize(4, 4);
    shared.queue.initialize((kInLine ? 3 : 1) + kConsumerWarps + kDqWarps);
    for (int slot = 0; slot < kDqSlots; ++slot) {
      ptx::initialize(shared.dq_staged[0][slot], 4);
      ptx::initialize(shared.dq_staged[1][slot], 4);
      ptx::initialize(shared.dq_open[slot], 1);
    }
    ptx::initialize(shared.dq_baton[0], 1);
    ptx::initialize(shared.dq_baton[1], 1);
    shared.share_gates.initialize(1, 4 * kDqGroups + (kInLine ? 1 : 0));
    if constexpr (kTwins) shared.post.initialize();
  }
  ptx::publish_barriers();
  if constexpr (kTwins) ptx::sync_cluster();
  ptx::wait_for_earlier_kernels();
  if constexpr (!kInLine) ptx::let_next_kernel_start();

  const int warp = ptx::warp();
  if (warp < 4) {
    ptx::shrink_registers<kLoaderRegisters>();
    if (warp == 0) load_keys(p, shared);
    if (warp == 1) load_queries(p, shared);
    if (kInLine && warp >= 2) Courier(p, shared, warp - 2).run();
  } else if (!kSharedDq && warp >= 12) {
    ptx::shrink_registers<kDqRegisters>();
    if constexpr (kTwins) {
      compute_dq<TwinDqAdder<Shared>>(p, shared, warp - 12);
    } else {
      compute_dq<DqAdder>(p, shared, warp - 12);
    }
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    if constexpr (!kSplit) {
      Consumer<true, true>(p, shared, warp - 4).run();
    } else if (warp < 8) {
      Consumer<true, false>(p, shared, warp - 4).run();
    } else {
      Consumer<false, true>(p, shared, warp - 8).run();
    }
  }
  if constexpr (kTwins) ptx::sync_cluster();
}

}  // namespace fulmen::hopper::backward
