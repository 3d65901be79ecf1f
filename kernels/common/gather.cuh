// Brings the rows of a cache into a tile by cp.async, wherever each of them lies. A warp has rows
// of its own, and a lane looks up the page of one.
//
// Both families store a tile alike: as `slabs` of 128 bytes a row, in which the 16-byte chunk c
// lies at c XOR (row % 8).
#pragma once

#include "common/cache_parameters.h"
#include "common/fragment.cuh"
#include "common/opaque.cuh"
#include "ptx/global.cuh"
#include "ptx/shared.cuh"

namespace fulmen {

// The value of each 8-bit code, in kElement or, for fp32, in bf16. Both hold all of them exactly.
template <Element kElement, bool kPresent = true>
struct CodeTable {
  uint16_t values[256];

  // All of the block's threads call it, ahead of a barrier.
  FULMEN_INLINE void fill(EightBit type, int threads) {
    for (int code = static_cast<int>(threadIdx.x); code < 256; code += threads) {
      uint32_t bits = bf16_bits_of(type, code);
      if (kElement == Element::kFloat16) bits = ptx::pack<kElement>(__uint_as_float(bits << 16), 0);
      values[code] = static_cast<uint16_t>(bits);
    }
  }

  // The n-th 16 bytes of the values of 16 codes.
  FULMEN_INLINE uint4 chunk_of(const uint32_t (&codes)[4], int n) const {
    const auto value = [&](int i) -> uint32_t { return values[codes[i / 4] >> i % 4 * 8 & 0xff]; };
    const auto word = [&](int i) {
      return kElement == Element::kFloat32 ? value(i) << 16 : value(2 * i) | value(2 * i + 1) << 16;
    };
    return {word(4 * n), word(4 * n + 1), word(4 * n + 2), word(4 * n + 3)};
  }
};

template <Element kElement>
struct CodeTable<kElement, false> {
  FULMEN_INLINE void fill(EightBit /*type*/, int /*threads*/) {}
};

// The same without a table, for 16 bits.
template <Element kElement>
struct E4m3Values {
  FULMEN_INLINE uint4 chunk_of(const uint32_t (&codes)[4], int n) const {
    const auto word = [&](int i) {
      const uint32_t halves = ptx::widen_e4m3(codes[i / 2] >> i % 2 * 16);
      const float2 pair = ptx::unpack<Element::kFloat16>(halves);
      return kElement == Element::kFloat16 ? halves : ptx::pack<kElement>(pair.x, pair.y);
    };
    return {word(4 * n), word(4 * n + 1), word(4 * n + 2), word(4 * n + 3)};
  }
};

// Of `key`, and of every `step`-th after it. No branch keeps the look-ups from overlapping. A key
// past the end gets a slot that must not be read.
template <int kCount>
FULMEN_INLINE void find_slots(CacheSlot (&slots)[kCount], const Cache& cache,
                              const CachedKeys& keys, int32_t key, int32_t step = 0) {
  const int32_t first = keys.slots.begin + key;
  if (cache.table && !keys.slots.empty()) {
    UNROLLED
    for (int n = 0; n < kCount; ++n) {
      slots[n] = cache.find(keys, lesser(first + n * step, keys.slots.end - 1));
    }
  } else {
    CacheSlot slot{cache.table ? 0 : static_cast<int32_t>(keys.table_row), first, true};
    UNROLLED
    for (int n = 0; n < kCount; ++n, slot.token += step) slots[n] = slot;
  }
}

// A sequence whose values do not lie in its keys' slots, if `values` is not null.
struct MovedValues {
  const Moved* values = nullptr;
  int32_t sequence = 0;

  FULMEN_INLINE CacheSlot of(CacheSlot slot, const CachedKeys& keys) const {
    if (values && values->offsets)
      slot.token = values->token(sequence, slot.token - keys.slots.begin);
    return slot;
  }
};

// The kRows rows of a tile from `first_row` on, at most 32. Lane n holds the slot of the n-th. A
// piece is 16 bytes of the cache. With kCodes it waits in the first of the chunks that it will
// fill.
template <Element kElement, bool kCodes, int kRows, class Tile>
class Gather {
 public:
  FULMEN_INLINE Gather(Tile& tile, int first_row) : tile_(tile), first_row_(first_row) {}

  // The tile starts at `column` of `from`, which is negative for a second part. Only the first
  // `existing` rows are read. The others become zeros, as do the columns past the last part.
  template <bool kInParts>
  FULMEN_INLINE void start(const Rows& from, int column, bool is_last_part, int32_t head,
                           CacheSlot slot, int existing) const {
    const auto own = reinterpret_cast<uint64_t>(from.at<Source>(slot.page, slot.token, head));
    const int lane = opaque_lane();
    const int first_row = lane / kLanes;
    const int first_column = column + lane % kLanes * kPieceColumns;
    const uint32_t to = ptx::shared_address(&chunk(lane, first_row, 0, 0));
    UNROLLED
    for (int top = 0; top < kRows; top += kRowsAtOnce) {
      const uint64_t high = ptx::from_lane(static_cast<uint32_t>(own >> 32), first_row + top);
      const uint64_t low = ptx::from_lane(static_cast<uint32_t>(own), first_row + top);
      const Source* first = reinterpret_cast<const Source*>(high << 32 | low) + first_column;
      const bool is_mine = kRows % kRowsAtOnce == 0 || first_row + top < kRows;
      UNROLLED
      for (int group = 0; group < kGroups; ++group) {
        const int at = first_column + group * kGroupColumns;
        if (!is_mine || (kInParts && (at < 0 || (at >= from.dim && !is_last_part)))) continue;
        // With constants, all but the XOR goes into the instruction's offset.
        const uint32_t offset = top * 128 + group * kGroupSlabs * sizeof(tile_.slabs[0]);
        ptx::start_copy((to ^ top % 8 * 16) + offset, first + group * kGroupColumns,
                        top < existing - first_row && at < from.dim);
      }
    }
  }

  // Replaces the codes by their values. The thread has waited for its copies.
  FULMEN_INLINE void widen(EightBit type, const CodeTable<kElement>& table) const {
    if constexpr (kElement != Element::kFloat32) {
      // The commonest format spares shared memory the look-ups, which outweigh the products' reads.
      if (type == EightBit::kE4m3) return widen_by(E4m3Values<kElement>{});
    }
    widen_by(table);
  }

 private:
  static constexpr int kSourceBytes = kCodes ? 1 : bytes_of(kElement);
  static constexpr int kPieceColumns = 16 / kSourceBytes;
  static constexpr int kChunks = bytes_of(kElement) / kSourceBytes;  // Of a piece.
  static constexpr int kLanes = kCodes ? 4 : 8;                      // That share a row.
  static constexpr int kRowsAtOnce = 32 / kLanes;
  static constexpr int kGroupColumns = kLanes * kPieceColumns;
  static constexpr int kGroupSlabs = kLanes * kChunks / 8;
  static constexpr int kGroups = Tile::kSlabs / kGroupSlabs;
  static_assert(kRows <= 32);

  struct Source {
    unsigned char bytes[kSourceBytes];
  };

  FULMEN_INLINE void widen_by(const auto& values) const {
    const int lane = opaque_lane();
    ROLLED
    for (int row = lane / kLanes; row < kRows; row += kRowsAtOnce) {
      ROLLED
      for (int group = 0; group < kGroups; ++group) {
        const uint4 piece = chunk(lane, row, group, 0);
        const uint32_t codes[4] = {piece.x, piece.y, piece.z, piece.w};
        UNROLLED
        for (int n = 0; n < kChunks; ++n) chunk(lane, row, group, n) = values.chunk_of(codes, n);
      }
    }
  }

  // The n-th of a lane's piece.
  FULMEN_INLINE uint4& chunk(int lane, int row, int group, int n) const {
    const int index = lane % kLanes * kChunks + n;
    auto* chunks =
        reinterpret_cast<uint4*>(tile_.slabs[group * kGroupSlabs + index / 8][first_row_ + row]);
    return chunks[(index ^ (first_row_ + row)) & 7];
  }

  Tile& tile_;
  int first_row_;
};

// Starts the copies of k with its tail or, if kValues, of v.
template <bool kValues>
FULMEN_INLINE void start_gather(const auto& gather, const CacheRows& rows, int column, int32_t head,
                                CacheSlot slot, int existing) {
  if (kValues || rows.k_tail.dim == 0) {
    gather.template start<false>(kValues ? rows.v : rows.k, column, true, head, slot, existing);
  } else {
    ROLLED
    for (int part = 0; part < 2; ++part) {
      gather.template start<true>(part == 0 ? rows.k : rows.k_tail, column - part * rows.k.dim,
                                  part == 1, head, slot, existing);
    }
  }
}

}  // namespace fulmen
