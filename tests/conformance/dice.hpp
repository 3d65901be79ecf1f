// Seeded choices that come out the same on every platform, which <random>'s distributions do not.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>

namespace fulmen::conformance {

// Roll at most once among a call's arguments or an operator's operands, which have no fixed order.
class Dice {
 public:
  explicit Dice(uint32_t seed) : random_(seed) {}

  uint32_t bits() { return static_cast<uint32_t>(random_()); }
  int between(int low, int high) { return low + static_cast<int>(bits() % (high - low + 1)); }
  bool one_in(int n) { return between(1, n) == 1; }

  template <class T>
  T pick(std::initializer_list<T> options) {
    return options.begin()[bits() % options.size()];
  }

 private:
  std::mt19937 random_;
};

}  // namespace fulmen::conformance
