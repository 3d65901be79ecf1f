// One warp, or several that gather, fill a ring with the K or the V of a cache.
//
// A tile comes by TMA if all its keys exist and each of its boxes lies in one page. Any other is
// gathered row by row, with zeros for the keys past the end, whose slots may hold NaN.
#pragma once

#include "common/gather.cuh"
#include "hopper/forward_parameters.h"
#include "hopper/tile.cuh"

namespace fulmen::hopper {

struct CachePlace {
  const CachedKeys& keys;
  int32_t head;
  int32_t key;
  int32_t column;
  MovedValues moved;
};

// Loads one sequence's tiles by TMA, from last to first. Each lane looks up one box, which serves
// for several tiles.
template <int kRows>
class BoxLoader {
 public:
  // Whether it has looked up the tile that starts there.
  FULMEN_INLINE bool holds(int32_t key) const { return key >= first_found_; }

  // The rows of a box divide the tile, the pages and the first key's slot.
  template <class Slot, int kStages>
  FULMEN_INLINE void load(Ring<Slot, kStages>& ring, const TensorMap& map, const Cache& cache,
                          const CacheBoxes& boxes, const CachePlace& from) {
    if (!holds(from.key)) look_up(cache, boxes, from);
    Slot& tile = ring.claim();
    if (ptx::elect()) ptx::arrive_expecting(ring.full(), sizeof(Slot));
    ptx::sync_warp();
    if (const auto row = static_cast<uint32_t>(key_ - from.key); row < kRows) {
      const Place<false> at{{page_, 0, 0}, from.head, token_, from.column};
      UNROLLED
      for (int slab = 0; slab < Slot::kSlabs; ++slab) {
        ptx::load_box(tile.slabs[slab][row], map, at.of_plain_slab(slab), ring.full());
      }
    }
    ptx::sync_warp();
    ring.advance();
  }

 private:
  FULMEN_INLINE void look_up(const Cache& cache, const CacheBoxes& boxes, const CachePlace& from) {
    first_found_ = from.key + kRows - 32 * boxes.rows;
    key_ = first_found_ + opaque_lane() * boxes.rows;
    const int32_t slot = from.keys.slots.begin + greater(key_, 0);
    const Divisor& pages = boxes.page_size;
    const CacheSlot found =
        cache.table ? cache.page_at(from.keys, pages.quotient(slot), pages.remainder(slot))
                    : cache.find(from.keys, slot);
    page_ = found.page;
    token_ = found.token;
  }

  int32_t first_found_ = 0x7fffffff;
  int32_t key_ = 0;
  int32_t page_ = 0;
  int32_t token_ = 0;
};

template <Element kElement, bool kValues, int kRows, int kColumns, int kStages, int kWarps>
class CacheLoader {
 public:
  using Slot = Tile<kRows, kColumns>;

  FULMEN_INLINE CacheLoader(Ring<Slot, kStages>& ring, const CacheParameters& p,
                            const CachePlace& place, int warp)
      : ring_(ring), p_(p), place_(place), first_row_(warp * kRunRows) {}

  FULMEN_INLINE void gather() const {
    start_and_wait<false>();
    publish();
  }

  FULMEN_INLINE void gather_codes(const CodeTable<kElement>& table) const {
    start_and_wait<true>();
    ROLLED
    for (int row = first_row_; row < kRows; row += kRunStep) run<true>(row).widen(p_.code, table);
    publish();
  }

 private:
  // The warps take runs of rows by turns.
  static constexpr int kRunRows = kRows % 32 == 0 && kWarps == 1 ? 32 : 16;
  static constexpr int kRunStep = kRunRows * kWarps;
  static constexpr int kRuns = ceil_div(kRows, kRunStep);

  template <bool kCodes>
  FULMEN_INLINE auto run(int first_row) const {
    return Gather<kElement, kCodes, kRunRows, Slot>(ring_.slot(), first_row);
  }

  template <bool kCodes>
  FULMEN_INLINE void start_and_wait() const {
    CacheSlot slots[kRuns];
    find_slots(slots, p_.cache, place_.keys, place_.key + first_row_ + opaque_lane(), kRunStep);
    ring_.claim();
    ROLLED
    for (int row = first_row_; row < kRows; row += kRunStep) {
      start_gather<kValues>(run<kCodes>(row), p_.rows, place_.column, place_.head,
                            place_.moved.of(slots[0], place_.keys),
                            place_.keys.slots.size() - place_.key - row);
      UNROLLED
      for (int n = 1; n < kRuns; ++n) slots[n - 1] = slots[n];
    }
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }

  // cp.async writes through the threads' proxy, as st.shared does.
  FULMEN_INLINE void publish() const {
    ptx::publish_to_async_proxy();
    ring_.publish();
  }

  Ring<Slot, kStages>& ring_;
  const CacheParameters& p_;
  CachePlace place_;
  int first_row_;
};

}  // namespace fulmen::hopper
