// The order in which the blocks of a persistent kernel take their work.
#pragma once

#include "common/base.h"

namespace fulmen {

// A unit is one head of one batch entry, and has `ranks` jobs, the longest first. Units go in
// sections, so that jobs with the same operands run at about the same time and find them in L2. A
// section hands out every unit's longest job, then every unit's second. The last section may be
// larger than the others: it is the one that has to let all blocks end together.
struct Sections {
  uint32_t ranks;
  uint32_t units;       // Of each section but the last.
  uint32_t last_begin;  // The last section's first unit.
  uint32_t last_units;

  struct Job {
    int32_t unit;
    int32_t rank;
  };

  FULMEN_INLINE Job job(uint32_t ticket) const {
    const bool is_last = ticket >= last_begin * ranks;
    const uint32_t base = is_last ? last_begin : ticket / (units * ranks) * units;
    const uint32_t size = is_last ? last_units : units;
    const uint32_t within = ticket - base * ranks;
    return {static_cast<int32_t>(base + within % size), static_cast<int32_t>(within / size)};
  }
};

// Blocks draw tickets from the counter until each has drawn one too many. So the last draw is known
// in advance, and leaves the counter at zero.
struct Tickets {
  uint32_t* counter;
  uint32_t count;
};

}  // namespace fulmen
