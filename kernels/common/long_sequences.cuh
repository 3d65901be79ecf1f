// Numbers the tiles of queries of a packed batch whose short sequences are left to another kernel.
// Those may be nearly all, so they get no slots, which a block would have to draw and drop.
#pragma once

#include "common/fragment.cuh"
#include "common/geometry.h"

namespace fulmen {

// Each lane counts the tiles of a run of sequences. The whole warp calls every function.
template <int kTile>
class LongSequences {
 public:
  FULMEN_INLINE LongSequences(const Packing& packing, int32_t short_queries)
      : packing_(packing), short_queries_(short_queries) {
    uint32_t tiles = 0;
    for (int32_t n = 0; n < run(); ++n) tiles += tiles_of(ptx::lane() * run() + n);
    through_mine_ = sum_through_lane(tiles);
  }

  // Sequences that overlap could have more than the `most` that the host has allowed for.
  FULMEN_INLINE uint32_t slots(uint32_t most) const {
    return lesser(ptx::from_lane(through_mine_, 31), most);
  }

  FULMEN_INLINE TilePlace place_of(uint32_t slot) const {
    const int owner = __ffs(ptx::ballot(slot < through_mine_)) - 1;
    if (owner < 0) return {};
    const uint32_t before = ptx::from_lane(through_mine_, greater(owner - 1, 0));
    if (owner > 0) slot -= before;
    ROLLED
    for (int32_t first = owner * run(); first < (owner + 1) * run(); first += 32) {
      const uint32_t tiles = tiles_of(first + ptx::lane());
      const uint32_t through = sum_through_lane(tiles);
      if (const int lane = __ffs(ptx::ballot(slot < through)) - 1; lane >= 0) {
        const auto token =
            static_cast<int32_t>(slot - ptx::from_lane(through - tiles, lane)) * kTile;
        const Extent extent = extent_of(true, packing_, first + lane);
        return {first + lane, extent, {token, lesser(token + kTile, extent.length)}};
      }
      slot -= ptx::from_lane(through, 31);
    }
    return {};
  }

 private:
  FULMEN_INLINE int32_t run() const { return ceil_div(packing_.sequences, 32); }

  FULMEN_INLINE uint32_t tiles_of(int32_t sequence) const {
    const int32_t length = sequence < packing_.sequences ? packing_.tokens_of(sequence).size() : 0;
    return length > short_queries_ ? ceil_div(length, kTile) : 0;
  }

  FULMEN_INLINE static uint32_t sum_through_lane(uint32_t x) {
    UNROLLED
    for (int distance = 1; distance < 32; distance *= 2) {
      const uint32_t earlier = ptx::from_lane(x, greater(ptx::lane() - distance, 0));
      if (ptx::lane() >= distance) x += earlier;
    }
    return x;
  }

  const Packing& packing_;
  int32_t short_queries_;
  uint32_t through_mine_;  // The tiles of this lane's run, and of all before it.
};

}  // namespace fulmen
