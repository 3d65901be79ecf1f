// Packs a boolean tensor over the scores into PackedBits.
#pragma once

#include "common/fragment.cuh"
#include "common/grid.cuh"
#include "common/mask_parameters.h"

namespace fulmen {

// Bit n is set unless byte n is 0.
FULMEN_INLINE uint32_t nonzero_bytes(uint32_t x) {
  const uint32_t tops = (((x & 0x7f7f7f7f) + 0x7f7f7f7f) | x) & 0x80808080;
  return tops * 0x00204081 >> 28;
}

FULMEN_INLINE uint64_t nonzero_bytes(const uint4 x) {
  return nonzero_bytes(x.x) | nonzero_bytes(x.y) << 4 | nonzero_bytes(x.z) << 8 |
         nonzero_bytes(x.w) << 12;
}

// The `count` keys from the element at `offset` on. The bits above them mean nothing.
FULMEN_INLINE uint32_t read_word(const PackParameters& p, int64_t offset, int32_t count) {
  if (p.strides[3] == 1 && p.is_bits) {
    const unsigned char* bytes = p.from + (offset >> 3);
    const auto skipped = static_cast<int32_t>(offset & 7);
    uint64_t bits = 0;
    UNROLLED
    for (int n = 0; n < 5; ++n) {
      if (8 * n < skipped + count) bits |= uint64_t{bytes[n]} << 8 * n;
    }
    return static_cast<uint32_t>(bits >> skipped);
  }
  if (p.strides[3] == 1) {
    // Aligned vectors may reach into other rows, but not outside the tensor.
    const auto skipped = static_cast<int32_t>(reinterpret_cast<uint64_t>(p.from + offset) % 16);
    const int64_t first = offset - skipped;
    if (p.lowest <= first && first + (skipped == 0 ? 31 : 47) <= p.highest) {
      const auto* vectors = reinterpret_cast<const uint4*>(p.from + first);
      uint64_t bits = nonzero_bytes(vectors[0]) | nonzero_bytes(vectors[1]) << 16;
      if (skipped != 0) bits |= nonzero_bytes(vectors[2]) << 32;
      return static_cast<uint32_t>(bits >> skipped);
    }
  }
  uint32_t bits = 0;
  ROLLED
  for (int n = 0; n < count; ++n, offset += p.strides[3]) {
    const bool bit =
        p.is_bits ? (p.from[offset >> 3] >> (offset & 7) & 1) != 0 : p.from[offset] != 0;
    bits |= static_cast<uint32_t>(bit) << n;
  }
  return bits;
}

// A warp packs a cell at a time, with two lanes to a row.
extern "C" __global__ __launch_bounds__(kUtilityThreads, 4) void fulmen_pack_bits(
    const __grid_constant__ PackParameters p) {
  const auto& [sequences, heads, queries, keys] = p.extents;
  const int64_t cells = int64_t{sequences} * heads * p.flags.rows * p.flags.columns;
  for (int64_t cell = thread_in_grid() / 32; cell < cells; cell += threads_in_grid() / 32) {
    int64_t rest = cell;
    const int32_t column = take_digit(rest, p.flags.columns);
    const int32_t row = take_digit(rest, p.flags.rows);
    const int32_t head = take_digit(rest, heads);
    const auto sequence = static_cast<int32_t>(rest);

    const int32_t key = column * kCell + ptx::lane() % 2 * 32;
    const int32_t end = key < keys ? lesser(row * kCell + kCell, queries) : 0;
    const uint32_t existing = bits_of({0, keys}, key);
    const int64_t from = sequence * p.strides[0] + head * p.strides[1] + key * p.strides[3];
    uint32_t* to = const_cast<uint32_t*>(p.to.data) + sequence * p.to.sequence_stride +
                   head * p.to.head_stride + key / 32;
    uint32_t shown = 0;
    uint32_t hidden = 0;
    ROLLED
    for (int32_t query = row * kCell + ptx::lane() / 2; query < end; query += 16) {
      const uint32_t bits =
          read_word(p, from + query * p.strides[2], lesser(keys - key, 32)) & existing;
      to[query * p.to.query_stride] = keys == 1 ? 0 - bits : bits;
      shown |= bits;
      hidden |= bits ^ existing;
    }
    const uint32_t flags =
        (ptx::any(shown != 0) ? kShowsSome : 0) | (ptx::any(hidden != 0) ? kHidesSome : 0);
    if (p.flags.data && ptx::lane() == 0) p.flags.at(sequence, head, row, column) = flags;
  }
}

}  // namespace fulmen
