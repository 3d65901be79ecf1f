// The workspace of the backward pass, and the kernels that fill it before the main kernel and empty
// it afterwards. Each of their blocks takes one tile of queries of one head.
#pragma once

#include "common/mask.cuh"
#include "common/softmax.cuh"
#include "hopper/backward_parameters.h"
#include "ptx/sync.cuh"

namespace fulmen::hopper::backward {

constexpr Element kElement = kConfig.element;
constexpr bool kPacked = kConfig.packed;
constexpr int kQueryTile = kConfig.query_tile;

// One value for each query of a tile. Queries are the columns of the main kernel's fragments, and
// are ordered here so that a thread finds its four of every sixteen in one 16-byte load.
template <class T>
struct alignas(16) PerQuery {
  struct alignas(16) Four {
    T x[4];
  };
  Four fours[kQueryTile / 16][4];

  FULMEN_INLINE T& of(int query) {
    return fours[query / 16][query % 8 / 2].x[query / 8 % 2 * 2 + query % 2];
  }

  // Calls use(row, n, value) for each of the thread's values, in the terms of Accumulator::at.
  template <class Use>
  FULMEN_INLINE void for_each(Use use) const {
    UNROLLED
    for (int group = 0; group < kQueryTile / 16; ++group) {
      const Four mine = fours[group][ptx::lane() % 4];
      UNROLLED
      for (int i = 0; i < 8; ++i) {
        const int n = i / 4 * 2 + i % 2;
        use(i / 2 % 2, 4 * group + n, mine.x[n]);
      }
    }
  }
};

// Goes to shared memory with each tile of Q and dO.
struct RecordFront {
  RecordHeader header;
  PerQuery<float> log_sum;  // Base 2. It includes the maximum, unless the tile is exact.
  PerQuery<float> delta;    // dO . O - dLSE
};

// The rest is seldom needed, and is read where it lies.
struct Record {
  RecordFront front;
  PerQuery<float> max;
  PerQuery<int32_t> bounds[kConfig.ranges ? 2 : 1];  // Of the visible keys: begin, then end.
};

FULMEN_INLINE Record& record_at(const BackwardParameters& p, int index) {
  return *reinterpret_cast<Record*>(static_cast<char*>(p.records) +
                                    int64_t{index} * kConfig.record_bytes());
}

FULMEN_INLINE int record_index(const BackwardParameters& p, int batch, int head, int slot) {
  return (batch * p.geometry.heads + head) * p.query_slots + slot;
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

struct BlockTile {
  TilePlace place;
  int head;
  int index;
};

// The last tile comes first, so each kernel starts on what the one before left in L2.
FULMEN_INLINE BlockTile tile_of_block(const BackwardParameters& p) {
  const int block = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  const int head = block % p.geometry.heads;
  const int slot = block / p.geometry.heads % p.query_slots;
  const int batch = block / p.geometry.heads / p.query_slots;
  return {place_of_slot<kPacked>(p.geometry.queries, batch, slot, kQueryTile), head,
          record_index(p, batch, head, slot)};
}

FULMEN_INLINE float dot(uint32_t a, uint32_t b, float sum) {
  const float2 x = ptx::unpack<kElement>(a);
  const float2 y = ptx::unpack<kElement>(b);
  return fmaf(x.y, y.y, fmaf(x.x, y.x, sum));
}

// dO . O of every row of the tile, with eight lanes to a row.
FULMEN_INLINE void sum_products(const BackwardParameters& p, const BlockTile& tile,
                                float (&products)[kQueryTile]) {
  constexpr int kRowsAtOnce = kHelperThreads / 8;
  constexpr int kRounds = kQueryTile / kRowsAtOnce;
  constexpr int kSlabs = kConfig.v_dim / kSlabColumns;
  const Extent& extent = tile.place.extent;
  const int first_row = static_cast<int>(threadIdx.x) / 8;

  uint4 out[kRounds][kSlabs] = {};
  uint4 dout[kRounds][kSlabs] = {};
  UNROLLED
  for (int i = 0; i < kRounds * kSlabs; ++i) {
    const int query = tile.place.tokens.begin + first_row + i / kSlabs * kRowsAtOnce;
    const int column = i % kSlabs * kSlabColumns + ptx::lane() % 8 * 8;
    if (query >= extent.length || column >= p.out.dim) continue;
    const auto load = [&](const Rows& rows) {
      return *reinterpret_cast<const uint4*>(
          rows.at(extent.batch, extent.start + query, tile.head) + column);
    };
    out[i / kSlabs][i % kSlabs] = load(p.out);
    dout[i / kSlabs][i % kSlabs] = load(p.dout);
  }
  UNROLLED
  for (int round = 0; round < kRounds; ++round) {
    float sum = 0.0F;
    UNROLLED
    for (int slab = 0; slab < kSlabs; ++slab) {
      const uint4 a = out[round][slab];
      const uint4 b = dout[round][slab];
      sum = dot(a.w, b.w, dot(a.z, b.z, dot(a.y, b.y, dot(a.x, b.x, sum))));
    }
    sum = row_sum(sum);
    sum += ptx::exchange(sum, 4);
    if (ptx::lane() % 8 == 0) products[first_row + round * kRowsAtOnce] = sum;
  }
}

struct RowStatistics {
  float max;
  float log_sum;
  float dlse;
};

// A row that saw no key, or is past the end, gets an infinite sum, and so weights of 0.
FULMEN_INLINE RowStatistics read_statistics(const BackwardParameters& p, const BlockTile& tile,
                                            int query) {
  const RowStatistics empty{0.0F, ptx::infinity(), 0.0F};
  const Extent& extent = tile.place.extent;
  if (query >= extent.length) return empty;
  const auto read = [&](const RowValues& values, float absent) {
    return values.data ? values.at(extent.batch, extent.start + query, tile.head) : absent;
  };
  const bool from_lse = p.statistics.max.data == nullptr;
  const float max = read(from_lse ? p.statistics.lse : p.statistics.max, 0.0F);
  const float sum = read(p.statistics.sum, 1.0F);
  const float dlse = read(p.dlse, 0.0F);
  if (from_lse ? fabsf(max) == ptx::infinity() : sum == 0.0F) return empty;
  return {max, ptx::log2(sum), dlse};
}

// One thread for each row of the tile.
FULMEN_INLINE void record_row(const BackwardParameters& p, const BlockTile& tile, const Band& band,
                              const RowStatistics& row, float product, bool is_exact) {
  Record& record = record_at(p, tile.index);
  const int at = static_cast<int>(threadIdx.x);
  record.front.log_sum.of(at) = is_exact ? row.log_sum : fmaf(row.max, kLog2E, row.log_sum);
  record.front.delta.of(at) = product - row.dlse;
  if (is_exact) record.max.of(at) = row.max;
  if constexpr (kConfig.ranges) {
    const Span keys =
        visible_keys<true>(p.geometry, band, tile.place.extent, tile.place.tokens.begin + at);
    record.bounds[0].of(at) = keys.begin;
    record.bounds[kConfig.ranges].of(at) = keys.end;
  }
}

extern "C" __global__ __launch_bounds__(kHelperThreads) void fulmen_backward_prepare(
    const __grid_constant__ BackwardParameters p) {
  ptx::let_next_kernel_start();
  const BlockTile tile = tile_of_block(p);
  const Span rows = tile.place.tokens;
  if (rows.empty()) return;

  const int thread = static_cast<int>(threadIdx.x);
  const RowStatistics row =
      read_statistics(p, tile, thread < kQueryTile ? rows.begin + thread : kLastPosition);
  __shared__ float products[kQueryTile];
  sum_products(p, tile, products);
  auto* sums = reinterpret_cast<float4*>(&dq_sums_at(p, tile.index));
  UNROLLED
  for (int i = 0; i < int{sizeof(DqSums) / sizeof(float4)}; i += kHelperThreads)
    sums[i + thread] = {};

  // The exact form also serves a scale of 0 or less, since it scales before the mask is applied.
  const bool is_exact = ptx::any_in_block(fabsf(row.max) > kLargeScore || !is_fusable(p.scale));
  const Extent keys = extent_of<kPacked>(p.geometry.keys, tile.place.sequence);
  const Band band = p.geometry.band.resolve(tile.place.extent.length, keys.length);
  if (thread < kQueryTile) record_row(p, tile, band, row, products[thread], is_exact);
  if (ptx::warp() != kHelperThreads / 32 - 1) return;
  const Reach reach = reach_of<kConfig.ranges>(p.geometry, band, tile.place.extent, rows);
  if (ptx::lane() == 0) {
    record_at(p, tile.index).front.header = {
        .is_exact = is_exact,
        .index = tile.index,
        .all = reach.all,
        .any = reach.any,
        .first_row = {rows.begin + band.low, rows.begin + band.high},
        .keys = keys.length};
  }
}

// Scales the sums and rounds them to dQ. A thread takes 8 columns of a quad's two rows.
extern "C" __global__ __launch_bounds__(kHelperThreads) void fulmen_backward_finish(
    const __grid_constant__ BackwardParameters p) {
  ptx::wait_for_earlier_kernels();
  const BlockTile tile = tile_of_block(p);
  if (tile.place.tokens.empty()) return;
  const Extent& extent = tile.place.extent;
  const int thread = static_cast<int>(threadIdx.x);
  const int warp = thread / 64;
  const int quad = thread / 8 % 8;
  const int octet = thread % 8;

  float4 sums[kPieces][4];
  UNROLLED
  for (int i = 0; i < kPieces * 4; ++i) {
    sums[i / 4][i % 4] = dq_sums_at(p, tile.index).pieces[i / 4][warp].x[octet][4 * quad + i % 4];
  }
  UNROLLED
  for (int i = 0; i < kPieces * 2; ++i) {
    const int piece = i / 2;
    const int query = tile.place.tokens.begin + piece / kPiecesAcross * kGroupRows +
                      warp * kWarpRows + quad + i % 2 * 8;
    const int column = piece % kPiecesAcross * kSlabColumns + octet * 8;
    if (query >= extent.length || column >= p.dq.dim) continue;
    const auto pair = [&](int lane) {
      const float4 x = sums[piece][lane];
      return ptx::pack<kElement>((i % 2 ? x.z : x.x) * p.scale, (i % 2 ? x.w : x.y) * p.scale);
    };
    *reinterpret_cast<uint4*>(p.dq.at(extent.batch, extent.start + query, tile.head) + column) = {
        pair(0), pair(1), pair(2), pair(3)};
  }
}

}  // namespace fulmen::hopper::backward
