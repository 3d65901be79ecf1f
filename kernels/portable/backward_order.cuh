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

// A block's place in the order of one step.
struct Turn {
  int32_t mark;  // The progress of a block that has passed the step. 0 before there is any.
  int32_t gap;   // How many key tiles back the one before it is, or 0 if there is none.
};

// In shared memory.
class Order {
 public:
  // Takes the place of the block's number. All threads call it.
  FULMEN_INLINE uint32_t draw_ticket(const BackwardParameters& p) {
    if (threadIdx.x == 0) ticket_ = ptx::count_and_wrap(p.counter, gridDim.x - 1);
    sync_block<kConfig.threads()>();
    return ticket_;
  }

  // One thread calls this, before all that follows.
  FULMEN_INLINE void begin(const BackwardParameters& p) {
    const uint32_t slices = greater(qk_slices(p), v_slices(p));
    const Sections::Job job = p.sections.job(ticket_ / slices);
    progress_ = p.progress + (job.unit * slices + ticket_ % slices) * p.sections.ranks + job.rank;
    turns_[0] = turns_[1] = {};
  }

  // `position` numbers the steps alike in every block of a head, and falls from step to step.
  FULMEN_INLINE void plan(int parity, int position, int gap) {
    turns_[parity] = {kLastPosition - 1 - position, gap};
  }

  // The whole warp calls it.
  FULMEN_INLINE void wait(int parity) const {
    const Turn turn = turns_[parity];
    if (turn.gap > 0) ptx::acquire_count(progress_[-turn.gap], turn.mark);
  }

  // One thread calls these, after a barrier that follows the block's additions.
  FULMEN_INLINE void pass(int parity) const {
    if (turns_[parity].mark > 0) ptx::release_count(*progress_, turns_[parity].mark);
  }
  FULMEN_INLINE void end() const { ptx::release_count(*progress_, kLastPosition); }

 private:
  int32_t* progress_;  // Those of a head's key tiles are adjacent.
  Turn turns_[2];      // By the parity of the step.
  uint32_t ticket_;
};

}  // namespace fulmen::portable::backward
