// Fixes the order in which the key tiles add to the sums for dQ: from first to last, for each tile
// of queries. docs/portable.md has the design.
//
// Each block has a word of progress, which only grows. Before it adds to a tile of queries, it
// waits until the block that adds there before it has passed that tile. That block has an earlier
// ticket, so it is running or has ended, and a block that ends has passed everything. So whatever
// the offsets and the tile map hold, some block can always go on.
#pragma once

#include "portable/backward_records.cuh"

namespace fulmen::portable::backward {

// In shared memory. A `position` numbers the steps alike in every block of a head, and falls from
// step to step.
class Order {
 public:
  static constexpr int kNoTurn = -1;  // The gap of a step in which the block must add nothing.

  // Takes the place of the block's number. All threads call it.
  FULMEN_INLINE uint32_t draw_ticket(const BackwardParameters& p) {
    if (threadIdx.x == 0)
      ticket_ = ptx::count_and_wrap(p.counter, (kConfig.looping ? p.blocks : gridDim.x) - 1);
    sync_block<kConfig.threads()>();
    return ticket_;
  }

  // One thread calls this, before all that follows.
  FULMEN_INLINE void begin(const BackwardParameters& p) {
    const uint32_t slices = greater(qk_slices(p), v_slices(p));
    const Sections::Job job = p.sections.job(ticket_ / slices);
    progress_ = p.progress + (job.unit * slices + ticket_ % slices) * p.sections.ranks + job.rank;
  }

  // `gap` is how many key tiles back the one before this block is in a step, or 0 if there is none.
  FULMEN_INLINE void plan(int parity, int gap) { gaps_[parity] = gap; }

  // Returns whether the block has a turn. The whole warp calls it.
  FULMEN_INLINE bool wait(int parity, int position) const {
    const int gap = ptx::uniform(gaps_[parity]);
    if (gap > 0) ptx::acquire_count(progress_[-gap], mark_of(position));
    return gap != kNoTurn;
  }

  // One thread calls these, after a barrier that follows the block's additions.
  FULMEN_INLINE void pass(int position) const { ptx::release_count(*progress_, mark_of(position)); }
  FULMEN_INLINE void end() const { ptx::release_count(*progress_, kLastPosition); }

 private:
  FULMEN_INLINE static int32_t mark_of(int position) { return kLastPosition - 1 - position; }

  int32_t* progress_;  // Those of a head's key tiles are adjacent.
  int32_t gaps_[2];    // By the parity of the step.
  uint32_t ticket_;
};

}  // namespace fulmen::portable::backward
