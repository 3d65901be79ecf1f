// Draws problems across every feature, type, layout and awkward size.
#pragma once

#include <cstdint>

#include "conformance/case.hpp"
#include "conformance/variants.hpp"

namespace fulmen::conformance {

// What a problem may cost. kEmulator keeps to a few tiles, and kGpu reaches more than a GPU has
// SMs.
enum class Sizes { kCpu, kEmulator, kGpu };

inline int count_variants(Backend backend) { return static_cast<int>(variants_of(backend).size()); }

// On a GPU, enough to meet each variant with many shapes.
inline int default_problems(Backend backend) {
  return (backend == Backend::kCpu ? 10 : 14) * count_variants(backend);
}

// Draws from the variant of that number. The same arguments give the same problem on every machine.
Case draw_case(Backend backend, Sizes sizes, int number, uint32_t seed);

}  // namespace fulmen::conformance
