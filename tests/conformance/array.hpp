// A strided tensor for tests. Whatever has not been set has all its bits set, between the elements
// too. That is NaN, except in HiFloat8.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

#include "conformance/dice.hpp"
#include "conformance/number.hpp"

namespace fulmen::conformance {

using Index = std::array<int64_t, 4>;
using Values = std::vector<double>;  // In the order of the indices, whatever the storage.

// How the elements lie in memory. The default is compact.
struct Storage {
  std::array<int, 4> inner_first{3, 2, 1, 0};
  Index padding{};  // Unused elements after each run along the axis.
  std::array<bool, 4> reversed{};
  int step = 1;    // Of the innermost axis.
  int offset = 0;  // Of the lowest element from a 16-byte boundary.
};

// About half of these keep rows whole and aligned, so that a GPU reads them in place.
Storage draw_storage(Dice& dice);

class Array {
 public:
  // An absent tensor.
  Array() = default;
  Array(fulmen_dtype dtype, Index shape, const Storage& storage = {});

  void fill(const std::function<double(Index)>& value);
  void assign(const Values& values);
  // Gives the axis stride 0.
  void broadcast(int axis) { strides_.at(axis) = 0; }

  // Leaves it only `count` positions of the axis, from `first` on.
  void narrow(int axis, int64_t first, int64_t count);
  // Calls `body` while it has only that position on each of the first two axes.
  void narrowed(Index index, const std::function<void()>& body);

  double at(Index index) const;
  void set(Index index, double value);
  // From an array of the same layout, bit for bit. The elements must be whole bytes.
  void copy_element(const Array& from, Index index);

  Values values() const;
  // Whether the memory between the elements is as it began.
  bool padding_is_untouched() const;

  // Compares all of the memory, bit for bit.
  bool operator==(const Array&) const = default;

  bool is_present() const { return dtype_ != FULMEN_ABSENT; }
  fulmen_dtype dtype() const { return dtype_; }
  const Index& shape() const { return shape_; }
  fulmen_layout layout(int rank = 4) const;
  float* floats() { return static_cast<float*>(data()); }
  void* data() { return is_present() ? &bytes_[origin_ * bits_of_type(dtype_) / 8] : nullptr; }

 private:
  int64_t place_of(Index index) const;
  template <class Visit>
  void for_each(const Visit& visit) const;

  fulmen_dtype dtype_ = FULMEN_ABSENT;
  Index shape_{};
  Index strides_{};
  int64_t origin_ = 0;
  std::vector<uint8_t> bytes_;
};

}  // namespace fulmen::conformance
