// A strided tensor for tests. Whatever has not been set holds NaN, between the elements too.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

#include "fulmen/fulmen.h"

namespace fulmen::cpu_test {

// The nearest value of the type, ties to even.
double round_to(fulmen_dtype dtype, double x);

// The largest relative error of round_to.
double unit_roundoff(fulmen_dtype dtype);

// The smallest positive value.
double smallest(fulmen_dtype dtype);

// The value of 16 bits of fp16 or bf16.
double decode(fulmen_dtype dtype, uint16_t bits);

enum class Storage { kCompact, kHeadMajor, kDimMajor, kPadded, kEverySecond, kReversed };
constexpr int kStorages = 6;

using Index = std::array<int64_t, 4>;
using Values = std::vector<double>;  // In the order of the indices, whatever the storage.

class Array {
 public:
  Array() = default;
  Array(fulmen_dtype dtype, Index shape, Storage storage = Storage::kCompact);

  void fill(const std::function<double(Index)>& value);
  void assign(const Values& values);
  // Gives the axis stride 0.
  void broadcast(int axis) { strides_.at(axis) = 0; }

  Values values() const;
  // Whether the memory between the elements is as it began.
  bool padding_is_untouched() const;

  const Index& shape() const { return shape_; }
  fulmen_layout layout(int rank = 4) const;
  void* data() { return bytes_.data() + origin_ * element_bytes(); }
  float* floats() { return static_cast<float*>(data()); }

 private:
  int64_t element_bytes() const { return dtype_ == FULMEN_FLOAT32 ? 4 : 2; }
  void for_each(const std::function<void(Index, int64_t byte)>& visit) const;

  fulmen_dtype dtype_ = FULMEN_ABSENT;
  Index shape_{};
  Index strides_{};
  int64_t origin_ = 0;
  std::vector<uint8_t> bytes_;
};

}  // namespace fulmen::cpu_test
