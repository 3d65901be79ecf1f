// One bit for each score that a thread holds, and the ways to gather them. The whole warp calls
// each.
#pragma once

#include "common/dropout.h"
#include "common/fragment.cuh"

namespace fulmen {

// Bits that were stored 32 to a word, along the rows or along the columns.
template <int kColumns>
struct StoredBits {
  static_assert(kColumns <= 128);
  static constexpr int kWords = ceil_div(kColumns, 32);

  uint32_t x[2];

  FULMEN_INLINE static constexpr int place(int n) { return n / 2 % 4 * 8 + n / 8 * 2 + n % 2; }
  FULMEN_INLINE bool at(int row, int n) const { return (x[row] & (1U << place(n))) != 0; }

  // word(row, column) gives the 32 columns from there on, of one of the warp's 16 rows.
  FULMEN_INLINE static StoredBits from_rows(const auto& word) {
    const int mine = ptx::lane() % 4;
    StoredBits bits{};
    UNROLLED
    for (int row = 0; row < 2; ++row) {
      const uint32_t loaded = mine < kWords ? word(row_in_warp(row), 32 * mine) : 0;
      UNROLLED
      for (int w = 0; w < kWords; ++w) {
        const uint32_t columns = ptx::from_lane(loaded, ptx::lane() - mine + w);
        bits.x[row] |= (columns >> 2 * mine & 0x03030303) << 2 * w;
      }
    }
    return bits;
  }

  // word(column) gives the warp's 16 rows of one column.
  FULMEN_INLINE static StoredBits from_columns(const auto& word) {
    uint32_t loaded[kWords];
    UNROLLED
    for (int w = 0; w < kWords; ++w) loaded[w] = word(32 * w + ptx::lane());
    StoredBits bits{};
    UNROLLED
    for (int n = 0; n < kColumns / 4; ++n) {
      const uint32_t rows = ptx::from_lane(loaded[n / 8], column_in_warp(n % 8)) >> row_in_warp(0);
      bits.x[0] |= (rows & 1) << place(n);
      bits.x[1] |= (rows >> 8 & 1) << place(n);
    }
    return bits;
  }
};

// Dropout's pattern, for rows that are queries or, if kByKey, keys.
template <int kColumns, bool kByKey>
struct DrawnBits {
  static constexpr int kSize = ceil_div(kColumns, 64);

  uint32_t x[kSize];

  FULMEN_INLINE bool at(int row, int n) const {
    const int square = n / 4 % 4;
    const int place =
        kByKey ? 8 * (n % 4) + 2 * row + square / 2 : 16 * row + n % 4 + square / 2 * 8;
    return (x[n / 16] & (1U << (place + square % 2 * 4))) != 0;
  }

  // Both positions are multiples of 16. The two threads that share a group in each square of 16
  // columns take the squares by turns.
  FULMEN_INLINE static DrawnBits draw(const Pattern& pattern, int first_row, int first_column) {
    const int odd = ptx::lane() / 4 % 2;
    const uint32_t rows = dropout_group(first_row) + ptx::lane() / 8;
    DrawnBits bits{};
    UNROLLED
    for (int pair = 0; pair < ceil_div(kColumns, 32); ++pair) {
      const uint32_t columns = first_column / 4 + 8 * pair + 4 * odd + ptx::lane() % 4;
      uint32_t both = (kByKey ? pattern.kept(columns, rows) : pattern.kept(rows, columns))
                      << 4 * odd;
      both |= ptx::exchange(both, 4);
      bits.x[pair / 2] |= kByKey ? (both >> odd & 0x55555555) << pair % 2
                                 : (both >> 8 * odd & 0x00ff00ff) << pair % 2 * 8;
    }
    return bits;
  }
};

// Gives the scores whose bit is clear the value `other`.
template <int kColumns>
FULMEN_INLINE void keep_only(Accumulator<kColumns>& s, const auto& bits, float other) {
  s.for_each([&](int row, int n, float& x) { x = bits.at(row, n) ? x : other; });
}

}  // namespace fulmen
