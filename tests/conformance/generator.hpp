// Draws problems across every feature, type, layout and awkward size.
#pragma once

#include <cstdint>

#include "conformance/attention.hpp"

namespace fulmen::conformance {

enum class Backend { kCpu, kHopper, kPortable };

// What a problem may cost. kEmulator keeps to a few tiles, and kGpu reaches more than a GPU has
// SMs.
enum class Sizes { kCpu, kEmulator, kGpu };

// A variant fixes what a kernel is compiled for: the type, the class of head dims, packing, ranges,
// determinism and the sign of the scale. Together they hold every combination of those, and the
// first few already hold each class of head dims and each feature.
int count_variants(Backend backend);

// On a GPU, enough to meet each kernel variant with many shapes.
constexpr int default_problems(Backend backend) {
  return backend == Backend::kHopper ? 2048 : backend == Backend::kPortable ? 640 : 352;
}

// The same arguments give the same problem on every machine.
Case draw_case(Backend backend, Sizes sizes, int variant, uint32_t seed);

}  // namespace fulmen::conformance
