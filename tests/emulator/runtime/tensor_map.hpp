// What the emulator's driver keeps in the 128 opaque bytes of a tensor map.
#pragma once

#include <array>
#include <cstdint>

namespace emulator {

struct TensorMapFields {
  static constexpr uint64_t kMark = 0x70616d726f736e65;

  uint64_t data;
  uint64_t mark;
  std::array<uint64_t, 5> extents;
  std::array<uint64_t, 5> stride_bytes;
  std::array<uint32_t, 5> box;
  uint32_t rank;
};

}  // namespace emulator
