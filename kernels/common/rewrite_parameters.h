// The parameters of the kernel that applies a Reading ahead of attention kernels that cannot.
#pragma once

#include "common/cache.h"
#include "common/reading.h"
#include "common/utility_parameters.h"

namespace fulmen {

// What a warp takes at a time.
constexpr int kRewriteTokens = 4;
constexpr int kRewriteHeads = 8;

// One of q, k, v and the tails, on its way to a copy of [entries, tokens, heads, dim]. An entry is
// one of the batch or, for a cache, one of its page table.
struct RewriteParameters {
  Rows from;
  Rows to;
  Element element;  // Of `to`, and of `from` unless is_eight_bit.
  bool is_eight_bit;
  bool is_query;
  EightBit code;
  int32_t entries;
  int32_t tokens;
  int32_t heads;

  float factor;
  Scales scales;
  SlotScales slot_scales;
  Rates rates;  // Its first column counts from that of `from`. It has no pairs if none is in there.

  Packing queries;
  Packing keys;
  Cache cache;
  int32_t* table;  // Optional. It gets each entry's own number, or -1 if its page is bad.
};

}  // namespace fulmen
