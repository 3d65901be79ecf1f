// Small kernels, written inside a test, that take the library's way to the device.
#pragma once

#include <gmock/gmock.h>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "conformance/gpu.hpp"
#include "gpu/device.hpp"

namespace fulmen::gpu_test {

using Words = std::vector<uint32_t>;

constexpr uint32_t kPoison = 0xffffffff;

// `body` can use the wrappers, and:
//   data      the words of global memory, also as `floats`
//   map       a tensor map of them, whose shape's `data` is filled in by run()
//   words     kSharedWords of shared memory, aligned to 1024 bytes, at the shared address `address`
//   barriers  two mbarriers, each initialised for one arrival
//   t         the thread's index
struct Probe {
  static constexpr int kSharedWords = 10240;

  // Returns the words as the kernel leaves them. Throws if it fails.
  Words run(Words data) const;

  std::string body;
  uint32_t threads = 32;
  uint32_t blocks = 1;
  std::optional<gpu::TensorMapShape> map;
  gpu::Start start = gpu::Start::kInOrder;
  uint32_t cluster_blocks = 1;
};

template <class Function>
Words tabulate(int count, Function word) {
  Words words;
  for (int i = 0; i < count; ++i) words.push_back(word(i));
  return words;
}

// Of 16-bit elements.
template <class Function>
Words tabulate_halves(int count, Function half) {
  return tabulate(count / 2, [&](int i) { return half(2 * i) | half(2 * i + 1) << 16; });
}

inline Words slice(const Words& words, ptrdiff_t first, ptrdiff_t count) {
  return {words.begin() + first, words.begin() + first + count};
}

inline uint32_t bits_of(float x) { return std::bit_cast<uint32_t>(x); }

// For tests that would hang or crash a real GPU.
class EmulatorOnly : public testing::Test {
 protected:
  void SetUp() override {
    if (!conformance::is_emulated(0)) GTEST_SKIP();
  }
};

}  // namespace fulmen::gpu_test
