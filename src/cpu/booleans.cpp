#include "cpu/booleans.hpp"

#include <bit>
#include <cstring>

namespace fulmen::cpu {
namespace {

static_assert(std::endian::native == std::endian::little);

// Bit n is set unless byte n is 0.
uint64_t pack_bytes(const uint8_t* bytes) {
  constexpr uint64_t kLow = 0x7f7f7f7f7f7f7f7f;
  uint64_t x = 0;
  std::memcpy(&x, bytes, sizeof x);
  const uint64_t ones = ((((x & kLow) + kLow) | x) & ~kLow) >> 7;
  return ones * 0x0102040810204080 >> 56;
}

// It reads no byte that holds none of the `count` bits, and may return more of them.
uint64_t read_bits(const uint8_t* data, int64_t first, int32_t count) {
  const uint8_t* bytes = data + (first >> 3);
  const auto skipped = static_cast<int32_t>(first & 7);
  uint64_t bits = bytes[0] >> skipped;
  for (int32_t n = 8 - skipped; n < count; n += 8) bits |= uint64_t{*++bytes} << n;
  return bits;
}

}  // namespace

uint64_t Booleans::cell(const Head& head, int32_t query, int32_t first_key) const {
  const auto& strides = layout_.strides;
  const int64_t step = strides[3];
  const int64_t first =
      head.sequence * strides[0] + head.index * strides[1] + query * strides[2] + first_key * step;
  const int32_t count = lesser(kCell, head.keys.length - first_key);
  const uint64_t existing = cell_bits_of({0, count}, 0);
  const bool packed = layout_.dtype == FULMEN_BIT;
  const auto is_set = [&](int64_t at) {
    return (packed ? data_[at >> 3] >> (at & 7) & 1 : data_[at]) != 0;
  };
  if (step == 0) return is_set(first) ? existing : 0;
  if (step == 1 && packed) return read_bits(data_, first, count) & existing;
  uint64_t bits = 0;
  int32_t n = 0;
  for (; step == 1 && n + 8 <= count; n += 8) bits |= pack_bytes(data_ + first + n) << n;
  for (; n < count; ++n) bits |= uint64_t{is_set(first + n * step)} << n;
  return bits;
}

}  // namespace fulmen::cpu
