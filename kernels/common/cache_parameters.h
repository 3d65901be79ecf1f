// What the host tells the forward kernels of both families about a cache.
#pragma once

#include "common/cache.h"
#include "common/eight_bit.h"

namespace fulmen {

// All that they are compiled for. Pages, two-part keys and the 8-bit format are left to the run.
enum class CacheKind { kNone, kPlain, kEightBit };

struct CacheParameters {
  Cache cache;
  CacheRows rows;
  bool has_codes;  // An 8-bit cache has none if it was repacked.
  EightBit code;
  int32_t short_queries;  // A packed sequence with no more is left to the decode kernel.
};

}  // namespace fulmen
