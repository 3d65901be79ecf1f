// How dQ = dS K is computed, and summed over the key tiles, which different blocks hold.
//
// Unordered, every key tile adds to sums that one kernel has cleared, and which are rounded later.
// Ordered, which repeats bit for bit, the key tiles of a tile of queries go from first to last: the
// first stores the sums, and the last reads them and writes dQ. A key tile waits only for one with
// an earlier ticket, so some block can always go on.
#pragma once

#include "hopper/backward_finisher.cuh"
#include "hopper/mma.cuh"

namespace fulmen::hopper::backward {

// An item's place in the order of one record.
class Share {
 public:
  Share() = default;
  FULMEN_INLINE Share(const RecordHeader& header, const Item& item) {
    if constexpr (!kOrdered) return;
    const Span keys = header.any;
    const int end = item.first_key + kKeyTile;
    const bool sees = !intersect(keys, {item.first_key, end}).empty();
    earlier_ = ptx::uniform(sees ? item.first_key / kKeyTile - keys.begin / kKeyTile : -1);
    is_last_ = ptx::any(keys.end <= end);
  }

  // Ranges and maps can leave a tile of queries in the middle of an item's walk without a key of
  // it.
  FULMEN_INLINE bool is_nothing() const {
    return (kConfig.ranges || kFeatures.mapped) && earlier_ < 0;
  }
  FULMEN_INLINE bool is_last() const { return is_last_; }
  FULMEN_INLINE int earlier() const { return earlier_; }

 private:
  int earlier_ = 0;
  bool is_last_ = false;
};

// Two warpgroups that share the pieces swap their shares from step to step, and have a slot each.
FULMEN_INLINE uint32_t slot_of(int piece, uint32_t step_parity) {
  return (piece + (kSharedDq ? step_parity : 0)) % kDqSlots;
}

// One warp's part of the products.
class DqAdder {
 public:
  FULMEN_INLINE DqAdder(const BackwardParameters& p, Shared& shared, int warp)
      : p_(p), shared_(shared), scores_(shared.ds, shared.ds_gates), warp_(warp) {}

  // Takes the next dS, and calls done() once it has no more need of K.
  template <class Done>
  FULMEN_INLINE void add(const Item& item, const KeyTile& k, int record, Share share, Done done) {
    const ScoreTile& ds = scores_.acquire();
    if (share.is_nothing()) scores_.release(), done();
    ROLLED
    for (int piece = kSharedDq ? (warp_ / 4 + step_parity_) % 2 : 0;
         piece < kPieces && !share.is_nothing(); piece += kDqGroups) {
      Accumulator<kSlabColumns> dq;
      start_transpose_product<kElement>(dq, ds.slabs[piece / kPiecesAcross],
                                        k.slabs[piece % kPiecesAcross]);
      if (share.is_last() && share.earlier() > 0) {
        ptx::wait_for_count(record_at(p_, record).front.header.shares, share.earlier());
      }
      finish<0>(dq);
      if (piece + kDqGroups >= kPieces) scores_.release(), done();
      WarpPiece& sums = dq_sums_at(p_, record).pieces[piece][warp_ % 4];
      if constexpr (!kOrdered) {
        send(dq, piece, sums);
      } else if (!share.is_last()) {
        hand_to_courier(dq, piece);
      } else {
        if (share.earlier() > 0) add_earlier(dq, sums);
        write(dq, item, record, piece);
      }
    }
    step_parity_ ^= 1;
  }

 private:
  using Piece = Accumulator<kSlabColumns>;

  FULMEN_INLINE WarpPiece& stage(const Piece& dq, uint32_t slot) {
    WarpPiece& staged = shared_.dq[slot][warp_ % 4];
    UNROLLED
    for (int i = 0; i < 8; ++i) {
      staged.x[i][ptx::lane()] = {dq.x[4 * i], dq.x[4 * i + 1], dq.x[4 * i + 2], dq.x[4 * i + 3]};
    }
    ptx::publish_to_async_proxy();
    ptx::sync_warp();
    return staged;
  }

  FULMEN_INLINE void send(const Piece& dq, int piece, WarpPiece& sums) {
    wait_for_stores<kConfig.dq_stages - 1>();
    const WarpPiece& staged = stage(dq, slot_of(piece, step_parity_));
    if (ptx::elect()) {
      ptx::add_floats(&sums, &staged, sizeof(WarpPiece));
      ptx::commit_stores();
    }
  }

  FULMEN_INLINE void hand_to_courier(const Piece& dq, int piece) {
    const uint32_t slot = slot_of(piece, step_parity_);
    slot_parities_ ^= 1 << slot;  // A slot starts out as sent.
    ptx::wait(shared_.dq_sent[slot], slot_parities_ >> slot & 1);
    stage(dq, slot);
    ptx::arrive(shared_.dq_staged[step_parity_][slot], ptx::lane() == 0);
  }

  FULMEN_INLINE static void add_earlier(Piece& dq, const WarpPiece& sums) {
    UNROLLED
    for (int i = 0; i < 8; ++i) {
      const float4 x = sums.x[i][ptx::lane()];
      dq.x[4 * i] += x.x, dq.x[4 * i + 1] += x.y, dq.x[4 * i + 2] += x.z, dq.x[4 * i + 3] += x.w;
    }
  }

  FULMEN_INLINE void write(Piece& dq, const Item& item, int record, int piece) const {
    dq.scale_rows({p_.scale, p_.scale});
    const auto from_first = static_cast<uint32_t>(record - item.first_record);
    const auto slots = static_cast<uint32_t>(p_.query_slots);
    const int head = item.kv_head * p_.geometry.group + static_cast<int>(from_first / slots);
    const int first_query = static_cast<int>(from_first % slots) * kQueryTile +
                            piece / kPiecesAcross * kGroupRows + warp_ % 4 * kWarpRows;
    const int column = piece % kPiecesAcross * kSlabColumns;
    const Place<kPacked> place{item.queries, head, first_query, column};
    if constexpr (kFeatures.wide) {
      store_rows<float>(p_.dq, place, dq);
    } else {
      store_rows<uint16_t>(p_.dq, place, narrow<kElement>(dq));
    }
  }

  const BackwardParameters& p_;
  Shared& shared_;
  Ring<ScoreTile, kConfig.ds_stages> scores_;
  int warp_;
  uint32_t step_parity_ = 0;
  uint32_t slot_parities_ = 0;
};

// The warpgroup that does nothing else.
FULMEN_INLINE void compute_dq(const BackwardParameters& p, Shared& shared, int warp) {
  Ring keys(shared.k, shared.k_gates);
  DqAdder adder(p, shared, warp);
  for_each_item(shared.queue, [&](const Item& item) {
    const KeyTile& k = keys.acquire();
    const int steps = ptx::uniform(item.steps);
    if (steps == 0) keys.release();
    Step step(p, item);
    ROLLED
    for (int left = steps - 1; left >= 0; --left, step.advance(p, item)) {
      const int record = step.record(p, item);
      adder.add(item, k, record, Share(record_at(p, record).front.header, item), [&] {
        if (left == 0) keys.release();
      });
    }
    if constexpr (kFinishesEarly) report_sums(p, item);
  });
  wait_for_stores();
}

// Two warps take the steps by turns, wait for the key tile before, send the staged pieces and wait
// for them to land. That takes most of a step, in which the products go on.
FULMEN_INLINE void run_courier(const BackwardParameters& p, Shared& shared, uint32_t courier) {
  uint32_t step_parity = 0;
  uint32_t slot_parities = 0;
  const auto deliver = [&](int record, Share share) {
    int32_t& shares = record_at(p, record).front.header.shares;
    if (share.earlier() > 0) ptx::wait_for_count(shares, share.earlier());
    ROLLED
    for (int piece = 0; piece < kPieces; ++piece) {
      const uint32_t slot = slot_of(piece, courier);
      ptx::wait(shared.dq_staged[courier][slot], slot_parities >> slot & 1);
      slot_parities ^= 1 << slot;
      if (ptx::elect()) {
        auto& sums = dq_sums_at(p, record).pieces[piece];
        if (share.earlier() == 0) {
          ptx::store_bytes(sums, shared.dq[slot], sizeof(sums));
        } else {
          ptx::add_floats(sums, shared.dq[slot], sizeof(sums));
        }
        ptx::commit_stores();
        ptx::wait_until_stores_have_read<0>();
        ptx::arrive(shared.dq_sent[slot]);
      }
    }
    if (ptx::elect()) ptx::set_count_after_stores(shares, share.earlier() + 1);
  };

  for_each_item(shared.queue, [&](const Item& item) {
    Step step(p, item);
    ROLLED
    for (int left = ptx::uniform(item.steps); left > 0; --left, step.advance(p, item)) {
      if (step_parity == courier) {
        const int record = step.record(p, item);
        const Share share(record_at(p, record).front.header, item);
        if (!share.is_nothing() && !share.is_last()) deliver(record, share);
      }
      step_parity ^= 1;
    }
  });
}

}  // namespace fulmen::hopper::backward
