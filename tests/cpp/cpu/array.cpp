#include "array.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

namespace fulmen::cpu_test {
namespace {

constexpr uint8_t kPoison = 0xff;  // A NaN of every type.
constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Format {
  int fraction_bits;
  int bias;
};

Format format_of(fulmen_dtype dtype) {
  if (dtype == FULMEN_FLOAT16) return {10, 15};
  return {dtype == FULMEN_BFLOAT16 ? 7 : 23, 127};
}

// Of a value that the type holds exactly.
uint16_t encode(fulmen_dtype dtype, double x) {
  const auto [fraction_bits, bias] = format_of(dtype);
  if (std::isnan(x)) return 0x7fff;
  const int sign = std::signbit(x) ? 0x8000 : 0;
  if (std::isinf(x)) return sign | (2 * bias + 1) << fraction_bits;
  const int exponent = std::max(std::ilogb(x), 1 - bias);
  const auto units = static_cast<int>(std::ldexp(std::abs(x), fraction_bits - exponent));
  return sign | (((exponent + bias - 1) << fraction_bits) + units);
}

}  // namespace

double round_to(fulmen_dtype dtype, double x) {
  if (dtype == FULMEN_FLOAT32) return static_cast<float>(x);
  if (!std::isfinite(x)) return x;
  const auto [fraction_bits, bias] = format_of(dtype);
  const int last_place = std::max(std::ilogb(x), 1 - bias) - fraction_bits;
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(x, -last_place)), last_place);
  return std::ilogb(rounded) > bias ? std::copysign(kInfinity, x) : rounded;
}

double unit_roundoff(fulmen_dtype dtype) {
  return std::ldexp(1.0, -format_of(dtype).fraction_bits - 1);
}

double smallest(fulmen_dtype dtype) {
  const auto [fraction_bits, bias] = format_of(dtype);
  return std::ldexp(1.0, 1 - bias - fraction_bits);
}

double decode(fulmen_dtype dtype, uint16_t bits) {
  const auto [fraction_bits, bias] = format_of(dtype);
  const double sign = (bits & 0x8000) != 0 ? -1 : 1;
  const int field = (bits & 0x7fff) >> fraction_bits;
  const int fraction = bits & ((1 << fraction_bits) - 1);
  if (field == 2 * bias + 1) return fraction == 0 ? sign * kInfinity : std::nan("");
  const int units = field == 0 ? fraction : fraction + (1 << fraction_bits);
  return sign * std::ldexp(units, std::max(field, 1) - bias - fraction_bits);
}

Array::Array(fulmen_dtype dtype, Index shape, Storage storage) : dtype_(dtype), shape_(shape) {
  std::array inner_first{3, 2, 1, 0};
  if (storage == Storage::kHeadMajor) inner_first = {3, 1, 2, 0};
  if (storage == Storage::kDimMajor) inner_first = {1, 0, 2, 3};
  int64_t size = storage == Storage::kEverySecond ? 2 : 1;
  for (const int axis : inner_first) {
    strides_.at(axis) = size;
    size = size * shape.at(axis) + (storage == Storage::kPadded ? 1 : 0);
  }
  if (storage == Storage::kPadded) origin_ = 1;
  if (storage == Storage::kReversed && size > 0) {
    origin_ = size - 1;
    for (int64_t& stride : strides_) stride = -stride;
  }
  bytes_.assign(size * element_bytes(), kPoison);
}

void Array::for_each(const std::function<void(Index, int64_t)>& visit) const {
  for (int64_t a = 0; a < shape_[0]; ++a) {
    for (int64_t b = 0; b < shape_[1]; ++b) {
      for (int64_t c = 0; c < shape_[2]; ++c) {
        const int64_t row = origin_ + a * strides_[0] + b * strides_[1] + c * strides_[2];
        for (int64_t d = 0; d < shape_[3]; ++d) {
          visit({a, b, c, d}, (row + d * strides_[3]) * element_bytes());
        }
      }
    }
  }
}

void Array::fill(const std::function<double(Index)>& value) {
  for_each([&](Index index, int64_t byte) {
    const double x = round_to(dtype_, value(index));
    if (dtype_ == FULMEN_FLOAT32) {
      const auto single = static_cast<float>(x);
      std::memcpy(&bytes_.at(byte), &single, sizeof single);
    } else {
      const uint16_t bits = encode(dtype_, x);
      std::memcpy(&bytes_.at(byte), &bits, sizeof bits);
    }
  });
}

void Array::assign(const Values& values) {
  size_t next = 0;
  fill([&](Index /*index*/) { return values.at(next++); });
}

Values Array::values() const {
  Values all;
  for_each([&](Index /*index*/, int64_t byte) {
    uint32_t bits = 0;
    std::memcpy(&bits, &bytes_.at(byte), element_bytes());
    all.push_back(dtype_ == FULMEN_FLOAT32 ? std::bit_cast<float>(bits) : decode(dtype_, bits));
  });
  return all;
}

bool Array::padding_is_untouched() const {
  std::vector<uint8_t> rest = bytes_;
  for_each([&](Index /*index*/, int64_t byte) {
    std::fill_n(&rest.at(byte), element_bytes(), kPoison);
  });
  return std::all_of(rest.begin(), rest.end(), [](uint8_t byte) { return byte == kPoison; });
}

fulmen_layout Array::layout(int rank) const {
  fulmen_layout layout{};
  layout.dtype = dtype_;
  layout.rank = static_cast<int16_t>(rank);
  layout.unaligned = rank == 4 ? 1 : 0;
  std::copy_n(shape_.begin(), rank, layout.shape);
  std::copy_n(strides_.begin(), rank, layout.strides);
  return layout;
}

}  // namespace fulmen::cpu_test
