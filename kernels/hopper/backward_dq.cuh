// How dQ = dS K is computed, and summed over the key tiles, which different blocks hold.
//
// Either they form a line (see backward_line.cuh), or each adds to sums that one kernel has
// cleared, and which another rounds.
#pragma once

#include "hopper/backward_loader.cuh"
#include "hopper/mma.cuh"
#include "ptx/global.cuh"

namespace fulmen::hopper::backward {

// Two warpgroups that share the pieces swap their shares from step to step, and have a slot each.
FULMEN_INLINE uint32_t slot_of(int piece, uint32_t step_parity) {
  return (piece + (kSharedDq ? step_parity : 0)) % kDqSlots;
}

// One warp's part of the products.
class DqAdder {
 public:
  FULMEN_INLINE DqAdder(const BackwardParameters& p, Shared& shared, int warp)
      : p_(p),
        shared_(shared),
        scores_(shared.ds, shared.ds_gates),
        shares_(shared.shares, shared.share_gates),
        warp_(warp) {}

  // Takes the next dS, and calls done() once it has no more need of K.
  template <class Done>
  FULMEN_INLINE void add(const Item& item, const KeyTile& k, Done done) {
    const ScoreTile& ds = scores_.acquire().own();
    const int first = kSharedDq ? (warp_ / 4 + step_parity()) % 2 : 0;
    Role role = Role::kNothing;
    ROLLED
    for (int piece = first; piece < kPieces; piece += kDqGroups) {
      Piece dq;
      start_transpose_product<kElement>(dq, ds.slabs[piece / kPiecesAcross],
                                        k.slabs[piece % kPiecesAcross]);
      // Each access to shared memory waits behind the products, so these go on beside this one.
      if (piece == first) role = shares_.acquire().uniform_role();
      const uint32_t slot = slot_of(piece, step_parity());
      const bool takes_slot = kInLine && role >= Role::kFirst;
      const bool is_final = piece + kDqGroups >= kPieces;
      if (takes_slot && !is_final) wait_for_slot(slot);
      finish<0>(dq);
      if (is_final) scores_.release(), done();

      if constexpr (!kInLine) send(dq, piece, slot);
      if (takes_slot) {
        if (is_final) wait_for_slot(slot);
        role == Role::kLast ? add_earlier(dq, slot) : stage(dq, slot);
        // Loads need the fence too, or the next fetch could overtake them.
        ptx::publish_to_async_proxy();
        ptx::sync_warp();
        ptx::arrive(shared_.dq_staged[step_parity()][slot], ptx::lane() == 0);
      }
      if (kInLine && (role == Role::kLast || role == Role::kAlone)) write(dq, item, piece);
    }
    ptx::sync_warp();
    shares_.release();
  }

 private:
  using Piece = Accumulator<kSlabColumns>;
  static_assert(kPieces >= kDqGroups);

  FULMEN_INLINE uint32_t step_parity() const { return shares_.stage() % 2; }

  FULMEN_INLINE void stage(const Piece& dq, uint32_t slot) {
    WarpPiece& staged = shared_.dq[slot][warp_ % 4];
    UNROLLED
    for (int i = 0; i < 8; ++i) staged.x[i][ptx::lane()] = dq.four(i);
  }

  FULMEN_INLINE void send(const Piece& dq, int piece, uint32_t slot) {
    WarpPiece& sums = dq_sums_at(p_, shares_.slot().record).pieces[piece][warp_ % 4];
    wait_for_stores<kConfig.dq_stages - 1>();
    stage(dq, slot);
    ptx::publish_to_async_proxy();
    ptx::sync_warp();
    if (ptx::elect()) {
      ptx::add_floats(&sums, &shared_.dq[slot][warp_ % 4], sizeof(WarpPiece));
      ptx::commit_stores();
    }
  }

  FULMEN_INLINE void wait_for_slot(uint32_t slot) {
    ptx::wait(shared_.dq_open[slot], slot_parities_ >> slot & 1);
    slot_parities_ ^= 1 << slot;
  }

  FULMEN_INLINE void add_earlier(Piece& dq, uint32_t slot) const {
    UNROLLED
    for (int i = 0; i < 8; ++i) dq.add_four(i, shared_.dq[slot][warp_ % 4].x[i][ptx::lane()]);
  }

  FULMEN_INLINE void write(Piece& dq, const Item& item, int piece) const {
    const Share& share = shares_.slot();
    dq.scale_rows({p_.scale, p_.scale});
    const int first_query =
        share.first_query + piece / kPiecesAcross * kGroupRows + warp_ % 4 * kWarpRows;
    const int column = piece % kPiecesAcross * kSlabColumns;
    const Place<kPacked> place{item.queries, share.head, first_query, column};
    if constexpr (kFeatures.wide) {
      store_rows<float>(p_.dq, place, dq);
    } else {
      store_rows<uint16_t>(p_.dq, place, narrow<kElement>(dq));
    }
  }

  const BackwardParameters& p_;
  Shared& shared_;
  Ring<ScoreStage, kConfig.ds_stages> scores_;
  Ring<Share, kShareStages> shares_;
  int warp_;
  uint32_t slot_parities_ = 0;
};

// The pieces that a twin takes at once. Two need fewer loads from shared memory and give dS back
// sooner, but leave the consumers no registers for ranges or features.
constexpr int kTwinPieces = kFeatures.has_hooks() || kConfig.ranges ? 1 : 2;

// One warp's part of a twin's half of dQ. Going by the keys of both blocks, it makes half as many
// sums in global memory, whose rate would otherwise bound the kernel.
template <class Shared>  // So that only twins compile it.
class TwinDqAdder {
 public:
  FULMEN_INLINE TwinDqAdder(const BackwardParameters& p, Shared& shared, int warp)
      : p_(p),
        shared_(shared),
        scores_(shared.ds, shared.ds_gates),
        shares_(shared.shares, shared.share_gates),
        warp_(warp) {}

  FULMEN_INLINE void add(const Item& /*item*/, const KeyTile& k, const auto& done) {
    ScoreStage& ds = scores_.acquire();
    ROLLED
    for (int slab = 0; slab < kSlabs; slab += kTwinPieces) {
      const int piece = first_twin_column() / kSlabColumns + slab;
      Accumulator<kTwinPieces * kSlabColumns> dq;
      start_transpose_product<kElement>(dq, ds.own().slabs[0], k.slabs[piece]);
      start_transpose_product<kElement, true>(dq, ds.from_twin().slabs[0],
                                              shared_.twin_k.slabs[slab]);
      DqSums& sums = dq_sums_at(p_, shares_.acquire().record);
      finish<0>(dq);
      if (slab + kTwinPieces == kSlabs) release_to_twins(scores_), done();
      UNROLLED
      for (int i = 0; i < 8 * kTwinPieces; ++i) {
        ptx::add_atomically(&sums.pieces[piece + i / 8][warp_].x[i % 8][ptx::lane()], dq.four(i));
      }
    }
    ptx::sync_warp();
    shares_.release();
  }

 private:
  static constexpr int kSlabs = kTwinColumns / kSlabColumns;

  const BackwardParameters& p_;
  Shared& shared_;
  Ring<ScoreStage, kConfig.ds_stages> scores_;
  Ring<Share, kShareStages> shares_;
  int warp_;
};

// The warpgroup that does nothing else.
template <class Adder>
FULMEN_INLINE void compute_dq(const BackwardParameters& p, Shared& shared, int warp) {
  Ring keys(shared.k, shared.k_gates);
  Adder adder(p, shared, warp);
  for_each_item(shared.queue, [&](const Item& item) {
    const KeyTile& k = keys.acquire();
    const int steps = ptx::uniform(item.steps);
    if (steps == 0) keys.release();
    ROLLED
    for (int left = steps - 1; left >= 0; --left) {
      adder.add(item, k, [&] {
        if (left == 0) keys.release();
      });
    }
  });
  wait_for_stores();
}

}  // namespace fulmen::hopper::backward
