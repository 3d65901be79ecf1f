// The workspace of the backward pass, and the kernels that fill it before the main kernel and empty
// it afterwards. Each of their blocks takes one tile of queries of one head.
#pragma once

#include "common/records.cuh"
#include "hopper/backward_parameters.h"
#include "ptx/sync.cuh"

namespace fulmen::hopper::backward {

constexpr Element kElement = kConfig.element;
constexpr Features kFeatures = kConfig.features;
constexpr bool kPacked = kConfig.packed;
constexpr bool kOrdered = kConfig.ordered;
constexpr Roles kRoles = kConfig.roles;
constexpr int kQueryTile = kConfig.query_tile;
constexpr int kStepCells = kQueryTile / kCell;

using Record = fulmen::Record<kQueryTile>;
using RecordFront = Record::Front;

FULMEN_INLINE Record& record_at(const BackwardParameters& p, int index) {
  return Record::at(kConfig.ranges, p, index);
}

// dQ is summed in pieces of 64 x 64, each as its accumulator holds it.
struct WarpPiece {
  float4 x[8][32];  // [8 columns][lane]
};
constexpr int kPiecesAcross = kConfig.qk_dim / kSlabColumns;
constexpr int kPieces = kQueryTile / kGroupRows * kPiecesAcross;

struct DqSums {
  WarpPiece pieces[kPieces][4];
};

FULMEN_INLINE DqSums& dq_sums_at(const BackwardParameters& p, int index) {
  return static_cast<DqSums*>(p.dq_sums)[index];
}

// In place of a record's count of shares: its sums have been rounded to dQ.
constexpr int32_t kRounded = 1 << 30;

// Writes kCount pieces of a tile of dQ from its sums, or as zeros. Each of 256 threads takes 8
// columns of a quad's two rows.
template <bool kZero, int kCount = kPieces>
FULMEN_INLINE void write_dq(const BackwardParameters& p, const BlockTile& tile,
                            int thread = static_cast<int>(threadIdx.x), int first_piece = 0) {
  const Extent& extent = tile.place.extent;
  const int warp = thread / 64;
  const int quad = thread / 8 % 8;
  const int octet = thread % 8;

  float4 sums[kCount][4] = {};
  UNROLLED
  for (int i = 0; !kZero && i < kCount * 4; ++i) {
    sums[i / 4][i % 4] =
        dq_sums_at(p, tile.index).pieces[first_piece + i / 4][warp].x[octet][4 * quad + i % 4];
  }
  UNROLLED
  for (int i = 0; i < kCount * 2; ++i) {
    const int piece = first_piece + i / 2;
    const int query = tile.place.tokens.begin + piece / kPiecesAcross * kGroupRows +
                      warp * kWarpRows + quad + i % 2 * 8;
    const int column = piece % kPiecesAcross * kSlabColumns + octet * 8;
    if (query >= extent.length || column >= p.dq.dim) continue;
    const auto pair = [&](int lane) {
      const float4 x = sums[i / 2][lane];
      return float2{(i % 2 ? x.z : x.x) * p.scale, (i % 2 ? x.w : x.y) * p.scale};
    };
    const auto narrow = [&](int lane) { return ptx::pack<kElement>(pair(lane).x, pair(lane).y); };
    if constexpr (kFeatures.wide) {
      auto* to = reinterpret_cast<float4*>(
          p.dq.at<float>(extent.batch, extent.start + query, tile.head) + column);
      to[0] = {pair(0).x, pair(0).y, pair(1).x, pair(1).y};
      if (column + 4 < p.dq.dim) to[1] = {pair(2).x, pair(2).y, pair(3).x, pair(3).y};
    } else {
      *reinterpret_cast<uint4*>(p.dq.at(extent.batch, extent.start + query, tile.head) + column) = {
          narrow(0), narrow(1), narrow(2), narrow(3)};
    }
  }
}

// Without the second bound, ptxas spills to get a kernel with a map down to fewer registers.
constexpr int kLeastBlocks = kFeatures.mapped ? 2 : 0;

extern "C" __global__ __launch_bounds__(kHelperThreads, kLeastBlocks) void fulmen_backward_prepare(
    const __grid_constant__ BackwardParameters p) {
  ptx::let_next_kernel_start();
  const BlockTile tile = tile_of_block(kPacked, p, kQueryTile);
  constexpr int kSlice = lesser(kConfig.v_dim, 256);
  [[maybe_unused]] const bool sees_nothing = write_record<kElement, kQueryTile, kSlice, kFeatures>(
      kPacked, kConfig.ranges, p, tile, dq_sums_at(p, tile.index), kOrdered ? 0 : 1,
      kConfig.v_dim / kSlice);
  // No key tile will be the last to add to these queries.
  if (kOrdered && ptx::any_in_block(sees_nothing)) write_dq<true>(p, tile);
}

extern "C" __global__ __launch_bounds__(kHelperThreads) void fulmen_backward_finish(
    const __grid_constant__ BackwardParameters p) {
  ptx::wait_for_earlier_kernels();
  const BlockTile tile = tile_of_block(kPacked, p, kQueryTile);
  if (tile.place.tokens.empty() || record_at(p, tile.index).front.header.shares == kRounded) return;
  write_dq<false>(p, tile);
}

}  // namespace fulmen::hopper::backward
