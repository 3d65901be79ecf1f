// The order in which the blocks of a persistent kernel take their work.
#pragma once

#include "common/base.h"

namespace fulmen {

// A unit is one head of one batch entry, and has `ranks` jobs, the longest first. Units go in
// sections whose shared operands fit in L2; a section hands out every unit's longest job, then
// every unit's second. The odd section goes first, so that the last is large enough to end evenly.
struct Sections {
  uint32_t ranks;
  uint32_t first_units;
  uint32_t units;

  struct Job {
    int32_t unit;
    int32_t rank;
  };

  FULMEN_INLINE Job job(uint32_t ticket) const {
    uint32_t base = 0;
    uint32_t size = first_units;
    if (ticket >= first_units * ranks) {
      base = first_units + (ticket - first_units * ranks) / (units * ranks) * units;
      size = units;
    }
    const uint32_t within = ticket - base * ranks;
    return {static_cast<int32_t>(base + within % size), static_cast<int32_t>(within / size)};
  }
};

// Block b starts on ticket b, and draws each later one from the counter. Every ticket is followed
// by one draw, so the last draw is known in advance and leaves the counter at zero.
struct Tickets {
  uint32_t* counter;
  uint32_t count;
};

}  // namespace fulmen
