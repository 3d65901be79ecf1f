#include "conformance/number.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

namespace fulmen::conformance {
namespace {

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

double finite_magnitude(Format format, int bits) {
  const int field = bits >> format.fraction_bits;
  const int fraction = bits & ((1 << format.fraction_bits) - 1);
  const int units = field == 0 ? fraction : fraction + (1 << format.fraction_bits);
  return units * power_of_two(std::max(field, 1) - format.bias - format.fraction_bits);
}

// A prefix tells how many of the seven bits are exponent. The exponent has a sign and a hidden 1.
double hifloat8_magnitude(int bits) {
  if (bits == 0) return 0;
  if (bits == 0x6f) return kInfinity;
  if (bits < 0x08) return power_of_two(bits - 23);
  if (bits < 0x10) return 1 + bits % 8 / 8.0;
  const int width = bits < 0x20 ? 0 : bits / 0x20;
  const int fraction_bits = std::min(3, 4 - width);
  const int exponent = (1 << width) + (bits >> fraction_bits) % (1 << width);
  const bool is_small = (bits >> (fraction_bits + width)) % 2 != 0;
  return power_of_two(is_small ? -exponent : exponent) *
         (1 + bits % (1 << fraction_bits) * power_of_two(-fraction_bits));
}

double decode_byte(fulmen_dtype dtype, int code) {
  const double sign = code >= 0x80 ? -1 : 1;
  const int bits = code & 0x7f;
  if (dtype == FULMEN_FLOAT8_E5M2) return decode(FULMEN_FLOAT16, code << 8);
  if (dtype == FULMEN_HIFLOAT8)
    return code == 0x80 ? std::nan("") : sign * hifloat8_magnitude(bits);
  return bits == 0x7f ? std::nan("") : sign * finite_magnitude({3, 7}, bits);
}

using Ladder =
    std::vector<std::pair<double, int>>;  // The finite magnitudes and their codes, rising.

Ladder ladder_of(fulmen_dtype dtype) {
  Ladder ladder;
  for (int code = 0; code < 0x80; ++code) {
    if (std::isfinite(decode_byte(dtype, code)))
      ladder.emplace_back(decode_byte(dtype, code), code);
  }
  std::ranges::sort(ladder);
  return ladder;
}

int encode_byte(fulmen_dtype dtype, double x) {
  static const std::array ladders{ladder_of(FULMEN_FLOAT8_E4M3), ladder_of(FULMEN_FLOAT8_E5M2),
                                  ladder_of(FULMEN_HIFLOAT8)};
  if (std::isnan(x)) return dtype == FULMEN_HIFLOAT8 ? 0x80 : 0x7f;
  const Ladder& ladder = ladders.at(dtype - FULMEN_FLOAT8_E4M3);
  const double size = std::abs(x);
  const auto above = std::lower_bound(ladder.begin() + 1, ladder.end() - 1, std::pair(size, 0));
  const int code = (above[0].first - size <= size - above[-1].first ? above[0] : above[-1]).second;
  return x < 0 && code != 0 ? code | 0x80 : code;
}

}  // namespace

int bits_of_type(int32_t dtype) {
  constexpr std::array kBits{0, 16, 16, 32, 32, 64, 8, 1, 8, 8, 8};
  return kBits.at(dtype);
}

double round_to(fulmen_dtype dtype, double x) {
  if (dtype == FULMEN_FLOAT32) return static_cast<float>(x);
  if (has_eight_bits(dtype)) return decode_byte(dtype, encode_byte(dtype, x));
  if (!std::isfinite(x)) return x;
  const auto [fraction_bits, bias] = format_of(dtype);
  const int last_place = std::max(exponent_of(x), 1 - bias) - fraction_bits;
  const double rounded = std::rint(x * power_of_two(-last_place)) * power_of_two(last_place);
  return exponent_of(rounded) > bias ? std::copysign(kInfinity, x) : rounded;
}

double unit_roundoff(fulmen_dtype dtype) {
  return power_of_two(-format_of(dtype).fraction_bits - 1);
}

double smallest(fulmen_dtype dtype) { return finite_magnitude(format_of(dtype), 1); }

double lowest(fulmen_dtype dtype) {
  return -power_of_two(format_of(dtype).bias + 1) * (1 - unit_roundoff(dtype));
}

double decode(fulmen_dtype dtype, uint16_t bits) {
  if (has_eight_bits(dtype)) return decode_byte(dtype, bits);
  const Format format = format_of(dtype);
  const double sign = (bits & 0x8000) != 0 ? -1 : 1;
  const int rest = bits & 0x7fff;
  const int infinity = (2 * format.bias + 1) << format.fraction_bits;
  if (rest >= infinity) return rest == infinity ? sign * kInfinity : std::nan("");
  return sign * finite_magnitude(format, rest);
}

uint16_t encode(fulmen_dtype dtype, double x) {
  if (has_eight_bits(dtype)) return encode_byte(dtype, x);
  x = round_to(dtype, x);
  const auto [fraction_bits, bias] = format_of(dtype);
  if (std::isnan(x)) return 0x7fff;
  const int sign = std::signbit(x) ? 0x8000 : 0;
  if (std::isinf(x)) return sign | (2 * bias + 1) << fraction_bits;
  const int exponent = std::max(exponent_of(x), 1 - bias);
  const auto units = static_cast<int>(std::abs(x) * power_of_two(fraction_bits - exponent));
  return sign | (((exponent + bias - 1) << fraction_bits) + units);
}

}  // namespace fulmen::conformance
