#include "cpu/rotation.hpp"

#include <array>

#include "cpu/tiles.hpp"

namespace fulmen::cpu {

void Rotation::apply(const Kernels& kernels, float* row, Span columns, int64_t position) const {
  using Table = std::array<float, kMaxHeadDim / 2>;
  const auto read = [&](const void* data, const int64_t* strides, Table& to) {
    std::byte* start = static_cast<std::byte*>(const_cast<void*>(data)) +
                       position * strides[0] * element_bytes(table_dtype_);
    kernels.load({&start, 1, table_dtype_, rotary_.pairs, strides[1]}, {to.data(), 0});
  };
  Table cos;
  Table sin;
  read(rotary_.cos, rotary_.cos_strides, cos);
  read(rotary_.sin, rotary_.sin_strides, sin);
  for (int32_t pair = 0; pair < rotary_.pairs; ++pair) {
    float& a = row[rotary_.column_of(pair, 0) - columns.begin];
    float& b = row[rotary_.column_of(pair, 1) - columns.begin];
    const float turned = a * cos[pair] - b * sin[pair];
    b = a * sin[pair] + b * cos[pair];
    a = turned;
  }
  if (dtype_ != FULMEN_FLOAT32) round_to(dtype_, kernels, row, columns.size(), row);
}

}  // namespace fulmen::cpu
