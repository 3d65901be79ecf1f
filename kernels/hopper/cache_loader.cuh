// One warp, or several that gather, fill a ring with the K or the V of a cache.
//
// A tile comes by TMA if all its keys exist and each of its boxes lies in one page. Any other is
// gathered row by row, with zeros for the keys past the end, whose slots may hold NaN.
#pragma once

#include "common/gather.cuh"
#include "hopper/tile.cuh"

namespace fulmen::hopper {

struct CachePlace {
  const CachedKeys& keys;
  int32_t head;
  int32_t key;
  int32_t column;
};

template <Element kElement, bool kValues, int kRows, int kColumns, int kStages, int kWarps>
class CacheLoader {
 public:
  using Slot = Tile<kRows, kColumns>;

  FULMEN_INLINE CacheLoader(Ring<Slot, kStages>& ring, const CacheParameters& p,
                            const CachePlace& place, int warp)
      : ring_(ring), p_(p), place_(place), first_row_(warp * kRunRows) {}

  // `box_rows` divides the tile and the pages. It is 0 if there is no map.
  FULMEN_INLINE bool suits_tma(int box_rows) const {
    if (box_rows == 0 || place_.key + kRows > place_.keys.slots.size()) return false;
    return !p_.cache.table || (place_.keys.slots.begin + place_.key) % box_rows == 0;
  }

  FULMEN_INLINE void load_boxes(const TensorMap& map, int box_rows) const {
    CacheSlot mine[1];
    find_slots(mine, p_.cache, place_.keys,
               place_.key + lesser(opaque_lane() * box_rows, kRows - box_rows));
    Slot& tile = ring_.claim();
    if (ptx::elect()) ptx::arrive_expecting(ring_.full(), sizeof(Slot));
    ROLLED
    for (int box = 0; box * box_rows < kRows; ++box) {
      const auto page = static_cast<int32_t>(ptx::from_lane(mine[0].page, box));
      const auto token = static_cast<int32_t>(ptx::from_lane(mine[0].token, box));
      const Place<false> at{{page, 0, 0}, place_.head, token, place_.column};
      if (ptx::elect()) {
        UNROLLED
        for (int slab = 0; slab < Slot::kSlabs; ++slab) {
          ptx::load_box(tile.slabs[slab][box * box_rows], map, at.of_slab(slab), ring_.full());
        }
      }
    }
    ring_.advance();
  }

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
      start_gather<kValues>(run<kCodes>(row), p_.rows, place_.column, place_.head, slots[0],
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
