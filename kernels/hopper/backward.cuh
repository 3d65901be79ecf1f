// The main Hopper backward kernel, for the BackwardConfig named kConfig. docs/hopper.md has its
// design.
//
// A block keeps one tile of K and V in shared memory and its dK and dV in registers, and streams
// tiles of Q and dO past them. Scores are computed transposed, with keys as rows, so P and dS are
// born as left operands for dV and dK. dQ takes dS from shared memory and is added to global sums.
#pragma once

#include "hopper/backward_loader.cuh"
#include "hopper/mma.cuh"

namespace fulmen::hopper::backward {

constexpr bool kSplit = kRoles == Roles::kSplit;
constexpr bool kSharedDq = kRoles == Roles::kSharedDq;
// At S and its exponentials. It gains 3% at head dim 128, and loses as much at 64.
constexpr bool kTakeTurns = !kSplit && kConfig.qk_dim > 64;
constexpr int kUpdateParts = kConfig.qk_dim == 256 ? 2 : 1;
constexpr int kLoaderRegisters = kSharedDq ? 24 : 32;
constexpr int kDqRegisters = 64;
constexpr int kConsumerRegisters = kSharedDq ? 240 : 208;

// Computes dQ = dS K piece by piece. Each warp adds its own 16 rows to the global sums.
class DqAdder {
 public:
  FULMEN_INLINE DqAdder(Shared& shared, int warp)
      : scores_(shared.ds, shared.ds_gates), staging_(shared.dq[warp]), warp_(warp) {}

  // Takes the next dS. Two warpgroups that share the pieces swap their shares from step to step.
  FULMEN_INLINE void add(const KeyTile& k, DqSums& sums) {
    const ScoreTile& ds = scores_.acquire();
    ROLLED
    for (int piece = kSharedDq ? (warp_ / 4 + scores_.stage()) % 2 : 0; piece < kPieces;
         piece += kDqGroups) {
      Accumulator<kSlabColumns> dq;
      start_transpose_product<kElement>(dq, ds.slabs[piece / kPiecesAcross],
                                        k.slabs[piece % kPiecesAcross]);
      finish<0>(dq);
      if (piece + kDqGroups >= kPieces) scores_.release();
      send(dq, sums.pieces[piece][warp_ % 4]);
    }
  }

 private:
  FULMEN_INLINE void send(const Accumulator<kSlabColumns>& dq, WarpPiece& to) {
    WarpPiece& staged = staging_[sent_++ % kConfig.dq_stages];
    wait_for_stores<kConfig.dq_stages - 1>();
    UNROLLED
    for (int i = 0; i < 8; ++i) {
      staged.x[i][ptx::lane()] = {dq.x[4 * i], dq.x[4 * i + 1], dq.x[4 * i + 2], dq.x[4 * i + 3]};
    }
    ptx::publish_to_async_proxy();
    ptx::sync_warp();
    if (ptx::elect()) {
      ptx::add_floats(&to, &staged, sizeof(WarpPiece));
      ptx::commit_stores();
    }
  }

  Ring<ScoreTile, kConfig.ds_stages> scores_;
  WarpPiece* staging_;
  int warp_;
  uint32_t sent_ = 0;
};

FULMEN_INLINE void compute_dq(const BackwardParameters& p, Shared& shared, int warp) {
  Ring keys(shared.k, shared.k_gates);
  DqAdder adder(shared, warp);
  for_each_item(shared.queue, [&](const Item& item) {
    const KeyTile& k = keys.acquire();
    Step step(item);
    ROLLED
    for (int left = ptx::uniform(item.steps); left > 0; --left, step.advance(p, item)) {
      adder.add(k, dq_sums_at(p, step.record(p, item)));
    }
    keys.release();
  });
  wait_for_stores();
}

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
        weights_(shared.weights, shared.weight_gates),
        adder_(shared, kSharedDq ? warp : 0),
        turns_(warp / 4),
        warp_row_(warp * kWarpRows) {}

  FULMEN_INLINE void run() {
    for_each_item(shared_.queue, [&](const Item& item) {
      if constexpr (kDv) dv_.clear();
      if constexpr (kDk) dk_.clear();
      first_key_ = ptx::uniform(item.first_key) + group_row();
      const int steps = ptx::uniform(item.steps);
      if constexpr (kDv) keys_.acquire();
      if constexpr (kDk) values_.acquire();

      // Shared pieces of dQ lag by a step, so that neither warpgroup waits for the other's dS.
      int earlier_record = 0;
      ROLLED
      for (int step = 0; step < steps; ++step) {
        const int record = take_step();
        if (kSharedDq && step > 0) add_dq(earlier_record);
        earlier_record = record;
      }
      if constexpr (kDk) values_.release();
      if (kSharedDq && steps > 0) add_dq(earlier_record);
      if constexpr (kDv) keys_.release();
      write_gradients(item);
    });
  }

 private:
  using Scores = Accumulator<kQueryTile>;
  using NarrowScores = Operand<kQueryTile>;

  FULMEN_INLINE int group_row() const { return warp_row_ & -kGroupRows; }

  FULMEN_INLINE void add_dq(int record) { adder_.add(keys_.slot(), dq_sums_at(p_, record)); }

  // Returns the index of the step's record.
  FULMEN_INLINE int take_step() {
    const QueryStage& stage = queries_.acquire();
    const RecordFront& record = shared_.records[queries_.stage()];
    NarrowScores p;
    Scores dp;

    turns_.take();
    if constexpr (kDv) {
      Scores s;
      start_product_with_transpose<kElement>(s, keys_.slot(), group_row(), stage.q);
      const bool is_exact = ptx::any(record.header.is_exact != 0);
      const bool is_partial =
          ptx::any(!record.header.all.covers({first_key_, first_key_ + kGroupRows}));
      finish<0>(s);
      // Two copies of the exponentials also keep ptxas from lifting dP's product in among them,
      // where there are no registers for it.
      if (is_exact || is_partial) {
        if (is_exact) subtract_max(s, record.header);
        mask(s, record.header);
        p = to_weights(s, record, is_exact ? kLog2E : p_.scale * kLog2E);
      } else {
        p = to_weights(s, record, p_.scale * kLog2E);
      }
      pin(p), pin(dv_);
    }
    turns_.pass();
    if constexpr (kDk) {
      start_product_with_transpose<kElement>(dp, values_.slot(), group_row(), stage.dout);
    }
    if constexpr (kDv) start_update<kElement, kUpdateParts>(dv_, p, stage.dout);
    if constexpr (!kDk) send_weights(p);
    if constexpr (!kDv) p = receive_weights();

    if constexpr (kDk) {
      finish<kDv ? 1 : 0>(dp);
      NarrowScores ds = to_score_gradients(p, dp, record);
      pin(ds), pin(dk_);
      start_update<kElement, kUpdateParts>(dk_, ds, stage.q);
      write_rows(scores_.claim(), warp_row_, ds);
      scores_.publish();
    }
    const int index = kSharedDq ? ptx::uniform(record.header.index) : 0;
    ptx::wait_for_mma<0>();
    if constexpr (kDk) pin(dk_);
    if constexpr (kDv) pin(dv_);
    queries_.release();
    return index;
  }

  FULMEN_INLINE void subtract_max(Scores& s, const RecordHeader& header) const {
    record_at(p_, header.index).subtract_max(s, p_.scale);
  }

  FULMEN_INLINE void mask(Scores& s, const RecordHeader& header) const {
    const int first = first_key_ + warp_row_ % kGroupRows + row_in_warp(0);
    record_at(p_, header.index).mask(kConfig.ranges, s, header, first);
  }

  FULMEN_INLINE static NarrowScores to_weights(Scores& s, const RecordFront& record, float factor) {
    record.to_weights(s, factor);
    return narrow<kElement>(s);
  }

  // dS = P (dP - delta), from the rounded P: there is no room to keep the other.
  FULMEN_INLINE static NarrowScores to_score_gradients(const NarrowScores& p, Scores& dp,
                                                       const RecordFront& record) {
    record.delta.for_each([&](int row, int n, float delta) {
      const float2 pair = ptx::unpack<kElement>(p.x[n / 2 * 2 + row]);
      dp.at(row, n) = (n % 2 == 0 ? pair.x : pair.y) * (dp.at(row, n) - delta);
    });
    return narrow<kElement>(dp);
  }

  FULMEN_INLINE void send_weights(const NarrowScores& p) {
    Weights& to = weights_.claim();
    UNROLLED
    for (int i = 0; i < p.kSize / 4; ++i) {
      to.x[i][threadIdx.x % kGroupThreads] = {p.x[4 * i], p.x[4 * i + 1], p.x[4 * i + 2],
                                              p.x[4 * i + 3]};
    }
    weights_.publish();
  }

  FULMEN_INLINE NarrowScores receive_weights() {
    const Weights& from = weights_.acquire();
    NarrowScores p;
    UNROLLED
    for (int i = 0; i < p.kSize / 4; ++i) {
      const uint4 four = from.x[i][threadIdx.x % kGroupThreads];
      p.x[4 * i] = four.x, p.x[4 * i + 1] = four.y, p.x[4 * i + 2] = four.z,
              p.x[4 * i + 3] = four.w;
    }
    ptx::sync_warp();
    weights_.release();
    return p;
  }

  // dK leaves through the Q part of a blank stage, and dV through the dO part.
  FULMEN_INLINE void write_gradients(const Item& item) {
    const Place<kPacked> place{item.keys, item.kv_head, item.first_key + warp_row_};
    const int row = warp_row_ % kQueryTile;
    ROLLED
    for (int blank = 0; blank < kBlankStages; ++blank) {
      QueryStage& stage = queries_.acquire();
      if (blank == warp_row_ / kQueryTile) {
        if constexpr (kDv) start_store(p_.dv, place, stage.dout, row, narrow<kElement>(dv_));
        if constexpr (kDk) {
          dk_.scale_rows({p_.scale, p_.scale});
          start_store(p_.dk, place, stage.q, row, narrow<kElement>(dk_));
        }
        wait_for_stores();
      }
      queries_.release();
    }
  }

  const BackwardParameters& p_;
  Shared& shared_;
  Ring<KeyTile, kConfig.kv_stages> keys_;
  Ring<ValueTile, kConfig.kv_stages> values_;
  Ring<QueryStage, kConfig.q_stages> queries_;
  Ring<ScoreTile, kConfig.ds_stages> scores_;
  Ring<Weights, 1> weights_;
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
    shared.query_gates.initialize(1, 8);
    shared.ds_gates.initialize(kKeyWarps, 4 * kDqGroups);
    shared.weight_gates.initialize(4, 4);
    shared.queue.initialize(1 + 8 + kDqWarps);
  }
  ptx::publish_barriers();
  ptx::wait_for_earlier_kernels();
  ptx::let_next_kernel_start();

  const int warp = ptx::warp();
  if (warp < 4) {
    ptx::shrink_registers<kLoaderRegisters>();
    if (warp == 0) schedule(p, shared);
    if (warp == 1) load_queries(p, shared);
  } else if (!kSharedDq && warp >= 12) {
    ptx::shrink_registers<kDqRegisters>();
    compute_dq(p, shared, warp - 12);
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
}

}  // namespace fulmen::hopper::backward
