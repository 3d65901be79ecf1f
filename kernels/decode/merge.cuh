// From partial results to the output. Of the blocks that share a unit, the last to arrive merges
// what all have left in the workspace, always in the order of the keys. No block waits for another.
#pragma once

#include "common/softmax.cuh"
#include "decode/memory.cuh"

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
    const Moved& moved = p.moved.out;
    out_token_ = kConfig.moved && moved.offsets ? moved.token(piece.sequence, query) : token_;
    head_ = head;
    factor_ = p.terms.out_scale * p.kv.v_scales.at(piece.sequence, piece.kv_head);
    if (p.terms.sinks) factor_ *= total_.add_sink(p.terms.sink(head));
    factor_ *= ptx::reciprocal(total_.sum);
  }

  FULMEN_INLINE float normalised(float sum) const { return is_empty_ ? 0.0F : sum * factor_; }
  FULMEN_INLINE uint32_t rounded(float low, float high) const {
    return is_empty_ ? 0 : ptx::pack<kElement>(low * factor_, high * factor_);
  }
  // Of the row, in elements.
  FULMEN_INLINE int64_t offset() const {
    const Rows& out = p_.out;
    return batch_ * out.batch_stride + out_token_ * out.token_stride + head_ * out.head_stride;
  }
  template <class T>
  FULMEN_INLINE T* start() const {
    return static_cast<T*>(p_.out.data) + offset();
  }
  FULMEN_INLINE void write_statistics() const {
    total_.write(p_.statistics, batch_, token_, head_);
  }

  // Four columns at each `step` from `column` on.
  template <int kCount>
  FULMEN_INLINE void write(int column, int step, const float4 (&sums)[kCount]) const {
    const auto write_as = [&](auto* to, const auto& convert) {
      UNROLLED
      for (int i = 0; i < kCount; ++i) {
        auto x = convert(sums[i]);
        if (column + i * step < p_.out.dim) *reinterpret_cast<decltype(x)*>(to + i * step) = x;
      }
    };
    if (!kConfig.lean && p_.wide) {
      write_as(start<float>() + column, [&](const float4& x) {
        return float4{normalised(x.x), normalised(x.y), normalised(x.z), normalised(x.w)};
      });
    } else {
      write_as(start<uint16_t>() + column, [&](const float4& x) {
        return uint2{rounded(x.x, x.y), rounded(x.z, x.w)};
      });
    }
  }

 private:
  const Parameters& p_;
  int32_t batch_;
  int32_t token_;
  int32_t out_token_;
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

  // Merges them into the present node, and goes on upwards for as long as it is the last. If there
  // are none, slot() is already written.
  FULMEN_INLINE void finish(Partials from) {
    ROLLED
    do {
      const int rows = from.count == 0 ? 0 : piece_.rows;
      ROLLED
      for (int row = worker() / kRowLanes; ptx::any(row < rows); row += kRowsAtOnce) {
        merge_row(from, row);
      }
      from = climb();
    } while (from.count != 0);
  }

 private:
  // A thread has kLoads loads of 16 bytes in flight.
  static constexpr int kLoads = 16;
  static constexpr int kVectors = kRows == kBandRows && kValueDim <= 128 ? 1 : kValueDim / 64;
  static constexpr int kRowLanes = kValueDim / 4 / kVectors;
  static constexpr int kRowsAtOnce = kWorkerThreads / kRowLanes;
  static_assert(kFanIn <= kRowLanes && kRowLanes <= 32);

  struct Share {
    float4 sums[kVectors] = {};
    RowTotal total = RowTotal::of_nothing();
  };

  FULMEN_INLINE static int worker() { return static_cast<int>(threadIdx.x) - kLoaderThreads; }
  FULMEN_INLINE static int column_of(int vector) {
    return 4 * (ptx::lane() % kRowLanes + vector * kRowLanes);
  }

  // Each of kMost lanes brings the total of one partial row, and gets that of all. The result is
  // the weight of its own.
  template <int kMost>
  FULMEN_INLINE static float join(RowTotal& total) {
    const float own = total.reference;
    UNROLLED
    for (int bit = 1; bit < kMost; bit *= 2) {
      total.reference = fmaxf(total.reference, ptx::exchange(total.reference, bit));
      total.max = fmaxf(total.max, ptx::exchange(total.max, bit));
    }
    const float weight = ptx::exp2((own - total.reference) * kLog2E);
    total.sum = ptx::rounded_product(total.sum, weight);
    UNROLLED
    for (int bit = 1; bit < kMost; bit *= 2) total.sum += ptx::exchange(total.sum, bit);
    return weight;
  }

  // Of at most kMost. A launch runs it about once, so each instruction counts, used or not.
  template <int kMost>
  FULMEN_INLINE static Share sum_of(const Partials& from, int row) {
    constexpr int kBatch = lesser(kMost, kLoads / kVectors);
    const PartialRow* partial = from.first + row;
    const int own = ptx::lane() % kMost;
    Share share;
    if (own < from.count) share.total = partial[own * from.stride].total;
    float own_weight = 0.0F;
    int first = 0;
    ROLLED
    do {
      float4 loaded[kBatch][kVectors] = {};
      UNROLLED
      for (int n = 0; n < kBatch; ++n, partial += from.stride) {
        if (n > 0 && first + n >= from.count) continue;
        UNROLLED
        for (int i = 0; i < kVectors; ++i) {
          loaded[n][i] = reinterpret_cast<const float4&>(partial->sums[column_of(i)]);
        }
      }
      if (first == 0) own_weight = join<kMost>(share.total);
      UNROLLED
      for (int n = 0; n < kBatch; ++n) {
        const float weight = ptx::exchange(own_weight, own ^ (first + n));
        UNROLLED
        for (int i = 0; i < kVectors; ++i) {
          const float4& x = loaded[n][i];
          float4& sum = share.sums[i];
          sum = {fmaf(x.x, weight, sum.x), fmaf(x.y, weight, sum.y), fmaf(x.z, weight, sum.z),
                 fmaf(x.w, weight, sum.w)};
        }
      }
      first += kBatch;
    } while (kBatch < kMost && first < from.count);
    return share;
  }

  FULMEN_INLINE void merge_row(const Partials& from, int row) const {
    const int read = lesser(row, piece_.rows - 1);  // The whole warp takes part.
    const bool are_few = kVectors <= 2 && ptx::uniform(from.count) <= 4;
    const Share share = are_few ? sum_of<4>(from, read) : sum_of<kFanIn>(from, read);
    ptx::sync_warp();  // The total is about to be overwritten.
    if (row >= piece_.rows) return;
    if (is_at_root()) {
      const Output output(p_, piece_, row, share.total);
      output.write(column_of(0), 4 * kRowLanes, share.sums);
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
