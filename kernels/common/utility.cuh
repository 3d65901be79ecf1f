// Kernels that tidy up around an attention kernel. They take any strides and any grid.
#pragma once

#include "common/fragment.cuh"
#include "common/grid.cuh"
#include "ptx/sync.cuh"

namespace fulmen {

template <class T>
FULMEN_INLINE void copy_rows(const CopyParameters& p) {
  const int64_t rows = int64_t{p.batch} * p.tokens * p.heads;
  for (int64_t row = thread_in_grid() / kCopyLanes; row < rows;
       row += threads_in_grid() / kCopyLanes) {
    const auto head = static_cast<int32_t>(row % p.heads);
    const auto token = static_cast<int32_t>(row / p.heads % p.tokens);
    const auto batch = static_cast<int32_t>(row / p.heads / p.tokens);
    const T* __restrict__ from = p.from.at<T>(batch, token, head);
    T* __restrict__ to = p.to.at<T>(batch, token, head);
    for (int column = ptx::lane() % kCopyLanes; column < p.to.dim; column += kCopyLanes) {
      to[column * p.to.dim_stride] = column < p.from.dim ? from[column * p.from.dim_stride] : 0;
    }
  }
}

// Without the second bound, ptxas spills on sm_80 to get down to 32 registers.
extern "C" __global__ __launch_bounds__(kUtilityThreads, 6) void fulmen_copy(
    const __grid_constant__ CopyParameters p) {
  p.element_bytes == 4 ? copy_rows<uint32_t>(p) : copy_rows<uint16_t>(p);
}

FULMEN_INLINE bool is_covered(const Packing& packing, int32_t token) {
  const int32_t sequence = packing.last_where([&](int32_t n) { return packing.start(n) <= token; });
  return packing.tokens_of(sequence).contains(token);
}

// The whole warp calls it.
template <class T>
FULMEN_INLINE void clear_token(const TokenOutputs& outputs, int32_t batch, int32_t token) {
  for (const Rows& rows : outputs.rows) {
    for (int head = 0; rows.data != nullptr && head < outputs.heads; ++head) {
      T* row = rows.at<T>(batch, token, head);
      for (int column = ptx::lane(); column < rows.dim; column += 32) {
        row[column * rows.dim_stride] = 0;
      }
    }
  }
  const Statistics& statistics = outputs.statistics;
  for (int head = ptx::lane(); head < outputs.heads; head += 32) {
    if (statistics.lse.data) statistics.lse.at(batch, token, head) = -ptx::infinity();
    if (statistics.max.data) statistics.max.at(batch, token, head) = -ptx::infinity();
    if (statistics.sum.data) statistics.sum.at(batch, token, head) = 0.0F;
  }
}

// Gives the tokens that belong to no sequence the outputs of a row that sees no key, and reports
// invalid offsets. Each lane tests one token, and its warp clears it.
extern "C" __global__ __launch_bounds__(kUtilityThreads) void fulmen_clear_uncovered(
    const __grid_constant__ ClearParameters p) {
  for (const TokenOutputs& side : p.sides) {
    const Packing& packing = side.packing;
    for (int64_t n = thread_in_grid(); p.status && n < packing.sequences; n += threads_in_grid()) {
      if (!packing.is_valid(static_cast<int32_t>(n))) ptx::set_bits(p.status, side.status_bit);
    }
    const int64_t tokens = side.heads == 0 ? 0 : int64_t{p.batch} * packing.tokens;
    // A warp's tokens are far apart, so that a run of uncovered ones is shared among many warps.
    const int64_t warps = threads_in_grid() / 32;
    for (int64_t first = thread_in_grid() / 32; first < tokens; first += 32 * warps) {
      const int64_t mine = first + ptx::lane() * warps;
      uint32_t lanes = ptx::ballot(
          mine < tokens && (p.everything || !is_covered(packing, static_cast<int32_t>(mine))));
      for (int64_t at = first; lanes != 0; lanes >>= 1, at += warps) {
        if ((lanes & 1) == 0) continue;
        const auto batch = static_cast<int32_t>(at / packing.tokens);
        const auto token = static_cast<int32_t>(at % packing.tokens);
        p.element_bytes == 4 ? clear_token<uint32_t>(side, batch, token)
                             : clear_token<uint16_t>(side, batch, token);
      }
    }
  }
}

}  // namespace fulmen
