// How the parts of a split item sum their gradients. They form a line, in which the first stores
// the sums, those after it add to them, and the last reads them. Each warp has a line of its own.
#pragma once

#include "hopper/backward_records.cuh"
#include "ptx/global.cuh"
#include "ptx/tma.cuh"

namespace fulmen::hopper::backward {

// The n-th of `count` nearly equal runs of a span.
FULMEN_INLINE Span run_of(Span whole, uint32_t n, uint32_t count) {
  const auto at = [&](uint32_t i) {
    return whole.begin + static_cast<int>(whole.size() * i / count);
  };
  return {at(n), at(n + 1)};
}

FULMEN_INLINE int take_number(uint32_t& arrivals) {
  return static_cast<int>(ptx::count_and_wrap(&arrivals, ~0U));
}

// How many shares must have landed before the one that has `earlier` ahead of it. The first stores
// the sums and the last reads them, but those between them need no order.
FULMEN_INLINE int shares_needed(const BackwardParameters& p, int earlier, bool is_last) {
  return p.is_strict || is_last ? earlier : lesser(earlier, 1);
}

// Of tiles with kKeyTile rows of kColumns sums. An item has `split_tile` and `part`.
template <int kColumns>
class PartSums {
 public:
  // `warp` counts the consumers' warps, and `warp_row` their rows.
  FULMEN_INLINE PartSums(const BackwardParameters& p, const auto& item, uint32_t parts, int warp,
                         int warp_row)
      : counts_(static_cast<PartCounts*>(p.split.counts)[item.split_tile * kConsumerWarps + warp]),
        sums_(static_cast<float4*>(p.split.sums) +
              (int64_t{item.split_tile} * kKeyTile + warp_row) * (kColumns / 4) + ptx::lane()) {
    earlier_ = item.part;
    if (!p.is_strict && ptx::lane() == 0) earlier_ = take_number(counts_.arrivals);
    earlier_ = ptx::uniform(earlier_);
    is_last_ = earlier_ == static_cast<int>(parts) - 1;
    if (earlier_ > 0) ptx::acquire_count(counts_.shares, shares_needed(p, earlier_, is_last_));
  }

  // The last part's `own` becomes the total.
  template <int kOwnColumns>
  FULMEN_INLINE void add(Accumulator<kOwnColumns>& own, int first_column) const {
    float4* sums = sums_ + first_column * kWarpRows / 4;
    // With more columns between two branches, ptxas starts more loads than it has registers for.
    constexpr int kFours = (kOwnColumns > 192 ? 64 : kOwnColumns) / 8;
    UNROLLED
    for (int first = 0; first < kOwnColumns / 8; first += kFours) {
      const auto for_each = [&](const auto& use) {
        UNROLLED
        for (int n = first; n < first + kFours; ++n) use(n, sums[32 * n]);
      };
      if (ptx::any(is_last_)) {
        for_each([&](int n, float4 sum) { own.add_four(n, sum); });
      } else if (earlier_ == 0) {
        for_each([&](int n, float4& sum) { sum = own.four(n); });
      } else {
        for_each([&](int n, float4& sum) { ptx::add_atomically(&sum, own.four(n)); });
      }
    }
  }

  // Returns whether this part is the one to write the gradients.
  FULMEN_INLINE bool finish() const {
    ptx::sync_warp();
    if (!is_last_ && ptx::elect()) ptx::raise_count_after_stores(counts_.shares);
    return is_last_;
  }

 private:
  PartCounts& counts_;
  float4* sums_;
  int earlier_;
  bool is_last_;
};

}  // namespace fulmen::hopper::backward
