// Finds what is wrong with the values that describe a cached sequence.
#pragma once

#include "common/cache.h"

namespace fulmen {

// As in fulmen.h.
constexpr int32_t kBadCacheLengths = 4;
constexpr int32_t kBadPages = 8;
constexpr int32_t kBadPositions = 16;

// Thread `index` of the `count` that share a sequence gets the status bits of its share of pages.
FULMEN_INLINE int32_t check_cache(const Cache& cache, const CachedKeys& keys, int32_t index,
                                  int32_t count) {
  if (!keys.is_valid) return kBadCacheLengths;
  if (!cache.table || keys.slots.empty()) return 0;
  const int32_t last = (keys.slots.end - 1) / cache.page_size;
  int32_t bits = 0;
  for (int32_t column = keys.slots.begin / cache.page_size + index; column <= last;
       column += count) {
    const int32_t page = cache.table[keys.table_row + column * cache.column_stride];
    bits |= Span{0, cache.pages}.contains(page) ? 0 : kBadPages;
  }
  return bits;
}

FULMEN_INLINE int32_t check_positions(const Rotary& rotary, const CachedKeys& keys,
                                      int32_t sequence, int32_t tokens, bool is_query) {
  if (!rotary.cos || !keys.is_valid || tokens == 0) return 0;
  const bool fits = rotary.position(keys, sequence, 0, is_query) >= 0 &&
                    rotary.position(keys, sequence, tokens - 1, is_query) < rotary.length;
  return fits ? 0 : kBadPositions;
}

}  // namespace fulmen
