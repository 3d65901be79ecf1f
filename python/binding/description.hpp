// A fulmen_problem, as the short list of its fields that are set. The struct itself is ten times
// as long as most problems' lists, so it is filled in only to make a plan.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "fields.hpp"
#include "fulmen/fulmen.h"
#include "tensor.hpp"

namespace fulmen::python {

class Description {
 public:
  Description(fulmen_pass pass, int32_t threads);

  void set_device(Device device);
  Device device() const;

  // Each field at most once. A float or a double is given as the bits of a double.
  void add(const Field& field, const fulmen_layout& layout);
  void add(const Field& field, int64_t value);
  void add(const Field& field, const std::array<int64_t, 4>& band);

  // Equal bytes make equal problems.
  std::string_view bytes() const;
  fulmen_problem problem() const;

 private:
  enum Word : uint8_t { kPass, kThreads, kDeviceType, kDeviceIndex, kFirstField };
  static constexpr size_t kLongestField = 9;

  // Each field is a word that names it, then its values. Those past `count_` are not initialised.
  std::array<int64_t, kFirstField + kMostFields * kLongestField> words_;
  size_t count_ = kFirstField;
};

}  // namespace fulmen::python
