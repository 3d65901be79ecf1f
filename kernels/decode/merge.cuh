// From partial results to the output. Of the blocks that share a unit, the last to arrive merges
// what all have left in the workspace, always in the order of the keys. No block waits for another.
#pragma once

#include "common/softmax.cuh"
#include "decode/loader.cuh"

namespace fulmen::decode {

constexpr int kValueDim = kConfig.v_dim;

// The extra floats also put adjacent rows in different banks of shared memory.
struct alignas(32) PartialRow {
  float sums[kValueDim];  // Of exp(score - total.reference) * v.
  RowTotal total;

  // It fills the whole sector, or L2 would fetch the rest from DRAM when the total is read.
  FULMEN_INLINE void set_total(const RowTotal& x) {
    auto* sector = reinterpret_cast<float4*>(&total);
    sector[0] = {x.max, x.reference, x.sum, 0.0F};
    sector[1] = {};
  }
};
static_assert(sizeof(PartialRow) == kConfig.partial_row_bytes());

// One row of the results.
class Output {
 public:
  // `total` is that of all its keys.
  FULMEN_INLINE Output(const Parameters& p, const Piece& piece, int row, RowTotal total)
      : p_(p), batch_(piece.queries.batch), is_empty_(total.is_empty()), total_(total) {
    const auto [query, head] = piece.row(p, row);
    token_ = piece.queries.start + query;
    head_ = head;
    factor_ = p.kv.v_scales.at(piece.sequence, piece.kv_head);
    if (p.terms.sinks) factor_ *= total_.add_sink(p.terms.sink(head));
    factor_ *= ptx::reciprocal(total_.sum);
  }

  FULMEN_INLINE float normalised(float sum) const { return is_empty_ ? 0.0F : sum * factor_; }
  template <class T>
  FULMEN_INLINE T* start() const {
    return p_.out.at<T>(batch_, token_, head_);
  }
  FULMEN_INLINE void write_statistics() const {
    total_.write(p_.statistics, batch_, token_, head_);
  }

  FULMEN_INLINE void write(int column, float4 sums) const {
    if (column >= p_.out.dim) return;
    const float4 x{normalised(sums.x), normalised(sums.y), normalised(sums.z), normalised(sums.w)};
    if (!kConfig.lean && p_.wide) {
      *reinterpret_cast<float4*>(start<float>() + column) = x;
    } else {
      *reinterpret_cast<uint2*>(start<uint16_t>() + column) = {ptx::pack<kElement>(x.x, x.y),
                                                               ptx::pack<kElement>(x.z, x.w)};
    }
  }

 private:
  const Parameters& p_;
  int32_t batch_;
  int32_t token_;
  int32_t head_;
  bool is_empty_;
  RowTotal total_;
  float factor_;
};

// Tiles of partial rows, at equal steps.
struct Partials {
  const PartialRow* first;
  int32_t stride;
  int32_t count;
};

// All workers call its functions together. A unit's pieces are the leaves of a tree, in which a
// node has up to kFanIn children and takes the slot of the first.
class Merger {
 public:
  FULMEN_INLINE Merger(const Parameters& p, const Piece& piece, bool& is_last)
      : p_(p),
        piece_(piece),
        is_last_(is_last),
        index_(piece.place.index),
        count_(piece.place.count),
        counters_(p.counters + piece.place.first_counter) {}

  FULMEN_INLINE bool is_at_root() const { return count_ == 1; }
  FULMEN_INLINE PartialRow* slot() const {
    const int32_t slot = piece_.place.first_slot + index_ * spacing_;
    return static_cast<PartialRow*>(p_.partials) + slot * p_.sharing.slot_rows;
  }

  // Call it once slot() is written. If that was the last of its siblings, it moves to their parent,
  // and returns them. Otherwise it returns none.
  FULMEN_INLINE Partials climb() {
    if (is_at_root()) return {};
    const int32_t stride = spacing_ * p_.sharing.slot_rows;
    index_ /= kFanIn;
    const int32_t siblings = lesser(count_ - index_ * kFanIn, kFanIn);
    ptx::sync_named<kWorkerThreads>(kWorkerBarrier);
    if (worker() == 0) is_last_ = ptx::arrive_last(counters_ + index_, siblings);
    ptx::sync_named<kWorkerThreads>(kWorkerBarrier);
    count_ = ceil_div(count_, kFanIn);
    counters_ += count_;
    spacing_ *= kFanIn;
    return {slot(), stride, is_last_ ? siblings : 0};
  }

  // Merges them into the present node, and goes on upwards for as long as it is the last.
  FULMEN_INLINE void finish(Partials from) {
    ROLLED
    for (; from.count != 0; from = climb()) {
      ROLLED
      for (int row = worker() / kRowLanes; ptx::any(row < piece_.rows); row += kRowsAtOnce) {
        merge_row(from, row);
      }
    }
  }

 private:
  // A thread has kVectors x kBatch loads of 16 bytes in flight.
  static constexpr int kVectors =
      kRows == kBandRows && kValueDim <= 128 ? 1 : greater(kValueDim / 64, 4);
  static constexpr int kBatch = lesser(16 / kVectors, 8);
  static constexpr int kRowLanes = kValueDim / 4 / kVectors;
  static constexpr int kRowsAtOnce = kWorkerThreads / kRowLanes;
  static_assert(kRowLanes <= 32);

  struct Share {
    float4 sums[kVectors] = {};
    RowTotal total{-ptx::infinity(), -0x1.fffffep127F, 0.0F};

    FULMEN_INLINE void add(const Share& other) {
      const float weight = ptx::exp2((other.total.reference - total.reference) * kLog2E);
      total.max = fmaxf(total.max, other.total.max);
      total.sum = fmaf(other.total.sum, weight, total.sum);
      UNROLLED
      for (int i = 0; i < kVectors; ++i) {
        const float4& x = other.sums[i];
        sums[i] = {fmaf(x.x, weight, sums[i].x), fmaf(x.y, weight, sums[i].y),
                   fmaf(x.z, weight, sums[i].z), fmaf(x.w, weight, sums[i].w)};
      }
    }
  };

  FULMEN_INLINE static int worker() { return static_cast<int>(threadIdx.x) - kLoaderThreads; }
  FULMEN_INLINE static int column_of(int vector) {
    return 4 * (ptx::lane() % kRowLanes + vector * kRowLanes);
  }

  FULMEN_INLINE static Share sum_of(const Partials& from, int row) {
    Share sum;
    ROLLED
    for (int first = 0; first < from.count; first += kBatch) {
      Share shares[kBatch];
      Share next;
      next.total.reference = sum.total.reference;
      UNROLLED
      for (int n = 0; n < kBatch; ++n) {
        if (first + n >= from.count) continue;
        const PartialRow& partial = from.first[(first + n) * from.stride + row];
        shares[n].total = partial.total;
        UNROLLED
        for (int i = 0; i < kVectors; ++i) {
          shares[n].sums[i] = reinterpret_cast<const float4&>(partial.sums[column_of(i)]);
        }
      }
      UNROLLED
      for (const Share& share : shares) {
        next.total.reference = fmaxf(next.total.reference, share.total.reference);
      }
      next.add(sum);
      UNROLLED
      for (const Share& share : shares) next.add(share);
      sum = next;
    }
    return sum;
  }

  FULMEN_INLINE void merge_row(const Partials& from, int row) const {
    const bool exists = row < piece_.rows;
    const Share share = sum_of({from.first, from.stride, exists ? from.count : 0}, row);
    ptx::sync_warp();  // The total is about to be overwritten.
    if (!exists) return;
    if (is_at_root()) {
      const Output output(p_, piece_, row, share.total);
      UNROLLED
      for (int i = 0; i < kVectors; ++i) output.write(column_of(i), share.sums[i]);
      if (column_of(0) == 0) output.write_statistics();
    } else {
      PartialRow& to = slot()[row];
      UNROLLED
      for (int i = 0; i < kVectors; ++i) {
        reinterpret_cast<float4&>(to.sums[column_of(i)]) = share.sums[i];
      }
      if (column_of(0) == 0) to.set_total(share.total);
    }
  }

  const Parameters& p_;
  const Piece& piece_;
  bool& is_last_;
  int32_t index_;  // Of the present node, among the `count_` of its level.
  int32_t count_;
  int32_t spacing_ = 1;  // Of their slots.
  uint32_t* counters_;   // Of the level above.
};

}  // namespace fulmen::decode
