#include "conformance/array.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

namespace fulmen::conformance {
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

// As std::ldexp(1, n) and std::ilogb(x), which would take most of the reference's time.
double power_of_two(int n) { return std::bit_cast<double>(static_cast<uint64_t>(n + 1023) << 52); }
int exponent_of(double x) {
  return static_cast<int>(std::bit_cast<uint64_t>(x) >> 52 & 0x7ff) - 1023;
}

// Of a value that the type holds exactly.
uint16_t encode(fulmen_dtype dtype, double x) {
  const auto [fraction_bits, bias] = format_of(dtype);
  if (std::isnan(x)) return 0x7fff;
  const int sign = std::signbit(x) ? 0x8000 : 0;
  if (std::isinf(x)) return sign | (2 * bias + 1) << fraction_bits;
  const int exponent = std::max(exponent_of(x), 1 - bias);
  const auto units = static_cast<int>(std::abs(x) * power_of_two(fraction_bits - exponent));
  return sign | (((exponent + bias - 1) << fraction_bits) + units);
}

}  // namespace

double round_to(fulmen_dtype dtype, double x) {
  if (dtype == FULMEN_FLOAT32) return static_cast<float>(x);
  if (!std::isfinite(x)) return x;
  const auto [fraction_bits, bias] = format_of(dtype);
  const int last_place = std::max(exponent_of(x), 1 - bias) - fraction_bits;
  const double rounded = std::rint(x * power_of_two(-last_place)) * power_of_two(last_place);
  return exponent_of(rounded) > bias ? std::copysign(kInfinity, x) : rounded;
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
  return sign * units * power_of_two(std::max(field, 1) - bias - fraction_bits);
}

Storage draw_storage(Dice& dice) {
  Storage storage;
  if (dice.one_in(6)) return storage;
  const bool keeps_rows = dice.one_in(2);
  const int fixed = keeps_rows || dice.one_in(2) ? 1 : 0;
  for (int place = 3; place > fixed; --place) {
    std::swap(storage.inner_first.at(place), storage.inner_first.at(dice.between(fixed, place)));
  }
  for (int axis = 0; axis < 4; ++axis) {
    if (dice.one_in(3)) storage.padding.at(axis) = keeps_rows ? 8 : dice.between(1, 3);
    storage.reversed.at(axis) = !keeps_rows && dice.one_in(6);
  }
  if (!keeps_rows && dice.one_in(5)) storage.step = 2;
  if (!keeps_rows && dice.one_in(2)) storage.offset = dice.between(1, 7);
  return storage;
}

Array::Array(fulmen_dtype dtype, Index shape, const Storage& storage)
    : dtype_(dtype), shape_(shape), origin_(storage.offset) {
  constexpr int kGuardElements = 8;
  const bool is_empty = std::ranges::count(shape, 0) > 0;
  int64_t size = storage.step;
  for (const int axis : storage.inner_first) {
    const bool reversed = storage.reversed.at(axis) && !is_empty;
    strides_.at(axis) = reversed ? -size : size;
    if (reversed) origin_ += size * (shape.at(axis) - 1);
    size = size * shape.at(axis) + storage.padding.at(axis);
  }
  origin_ += kGuardElements;
  bytes_.assign((kGuardElements + storage.offset + size + kGuardElements) * element_bytes(),
                kPoison);
}

// Visits each element's index and its place in bytes_.
template <class Visit>
void Array::for_each(const Visit& visit) const {
  for (int64_t a = 0; a < shape_[0]; ++a) {
    for (int64_t b = 0; b < shape_[1]; ++b) {
      for (int64_t c = 0; c < shape_[2]; ++c) {
        const int64_t row = origin_ + a * strides_[0] + b * strides_[1] + c * strides_[2];
        for (int64_t d = 0; d < shape_[3]; ++d) {
          visit(Index{a, b, c, d}, (row + d * strides_[3]) * element_bytes());
        }
      }
    }
  }
}

void Array::fill(const std::function<double(Index)>& value) {
  for_each([&](Index index, int64_t byte) {
    const double x = value(index);
    if (dtype_ == FULMEN_INT32) {
      const auto integer = static_cast<int32_t>(x);
      std::memcpy(&bytes_.at(byte), &integer, sizeof integer);
    } else if (dtype_ == FULMEN_FLOAT32) {
      const auto single = static_cast<float>(x);
      std::memcpy(&bytes_.at(byte), &single, sizeof single);
    } else {
      const uint16_t bits = encode(dtype_, round_to(dtype_, x));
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
  all.reserve(shape_[0] * shape_[1] * shape_[2] * shape_[3]);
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
  if (dtype_ == FULMEN_ABSENT) return layout;
  layout.dtype = dtype_;
  layout.rank = static_cast<int16_t>(rank);
  layout.unaligned = origin_ * element_bytes() % 16 != 0 ? 1 : 0;
  std::copy_n(shape_.begin(), rank, layout.shape);
  std::copy_n(strides_.begin(), rank, layout.strides);
  return layout;
}

}  // namespace fulmen::conformance
