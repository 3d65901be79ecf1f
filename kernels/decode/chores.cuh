// What the loader's warps do while the workers finish. It saves launches.
#pragma once

#include "common/cache_status.cuh"
#include "common/grid.cuh"
#include "common/softmax.cuh"
#include "decode/parameters.h"
#include "ptx/sync.cuh"

namespace fulmen::decode {

// As in fulmen.h.
constexpr int32_t kBadQuerySequences = 1;
constexpr int32_t kBadKeySequences = 2;

FULMEN_INLINE bool fits(const Packing& packing, int32_t sequence, int32_t longest) {
  return !packing.offsets ||
         (packing.is_valid(sequence) && packing.tokens_of(sequence).size() <= longest);
}

// `warp` counts over the grid, as in the next.
FULMEN_INLINE void report_bad_values(const Parameters& p, int32_t warp, int32_t warps) {
  const int32_t sequences = p.geometry.queries.sequences;
  const int32_t sharers = greater(warps / sequences, 1);
  int32_t bits = 0;
  ROLLED
  for (int32_t n = warp / sharers; n < sequences; n += warps) {
    if (!fits(p.geometry.queries, n, p.most_queries)) bits |= kBadQuerySequences;
    if (!fits(p.geometry.keys, n, p.most_keys)) bits |= kBadKeySequences;
    if (!p.cache.lengths.data) continue;
    const int32_t index = warp % sharers * 32 + ptx::lane();
    bits |= check_cache(p.cache, p.cache.keys_of(n), index, sharers * 32);
  }
  if (bits != 0) ptx::set_bits(p.status, bits);
}

FULMEN_INLINE void clear_uncovered(const Parameters& p, int32_t warp, int32_t warps) {
  const Packing& packing = p.geometry.queries;
  const Span spanned{packing.start(0), packing.start(packing.sequences)};
  const int32_t element_bytes = p.wide ? 4 : 2;
  ROLLED
  for (int32_t token = warp; token < packing.tokens; token += warps) {
    if (packing.lengths ? is_covered(packing, 0, token) : spanned.contains(token)) continue;
    ROLLED
    for (int32_t head = ptx::lane() / 8; head < p.geometry.heads; head += 4) {
      const int64_t offset = token * p.out.token_stride + head * p.out.head_stride;
      auto* row = reinterpret_cast<uint4*>(static_cast<char*>(p.out.data) + offset * element_bytes);
      ROLLED
      for (int i = ptx::lane() % 8; i < p.out.dim * element_bytes / 16; i += 8) row[i] = {};
      if (ptx::lane() % 8 != 0) continue;
      RowTotal{-ptx::infinity(), 0.0F, 0.0F}.write(p.statistics, 0, token, head);
    }
  }
}

FULMEN_NOINLINE void tidy(const Parameters& p, int own_warp) {
  const auto blocks = static_cast<int32_t>(gridDim.x);
  const int32_t warp = own_warp * blocks + static_cast<int32_t>(blockIdx.x);
  if (p.status) report_bad_values(p, warp, 4 * blocks);
  if (p.geometry.queries.offsets) clear_uncovered(p, warp, 4 * blocks);
}

// `own_warp` is from 0 to 3.
FULMEN_INLINE void do_chores(const Parameters& p, int own_warp) {
  if (p.tidies && (p.status || p.geometry.queries.offsets)) tidy(p, own_warp);
}

}  // namespace fulmen::decode
