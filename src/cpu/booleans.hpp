// Reads a boolean tensor over the scores where it lies, a cell's width at a time.
#pragma once

#include <cstdint>

#include "common/tile_map.h"
#include "fulmen/fulmen.h"

namespace fulmen::cpu {

// Bit n is set if position first + n lies in the span.
inline uint64_t cell_bits_of(Span span, int32_t first) {
  const auto below = [&](int32_t end) {
    const int32_t count = clamp(end, first, first + kCell) - first;
    return count == kCell ? ~uint64_t{0} : (uint64_t{1} << count) - 1;
  };
  return below(span.end) & ~below(span.begin);
}

// `mask` or `dropout_mask`.
class Booleans {
 public:
  Booleans(const fulmen_layout& layout, const void* data)
      : layout_(layout), data_(static_cast<const uint8_t*>(data)) {}

  bool is_present() const { return data_ != nullptr; }
  bool differs_by_query() const { return layout_.strides[2] != 0; }

  // Bit n is the element of key first_key + n, or 0 past the sequence. That key must exist.
  uint64_t cell(const Head& head, int32_t query, int32_t first_key) const;

 private:
  const fulmen_layout& layout_;
  const uint8_t* data_;
};

}  // namespace fulmen::cpu
