// Plain attention, written from the formula and sharing nothing with the library.
#pragma once

#include <string>

#include "conformance/attention.hpp"

namespace fulmen::conformance {

// Sets to NaN the input rows, and the elements of the biases, that the case's `poison` names.
void poison_unused_rows(Attention& attention);

// Where plain attention is taken to run.
enum class Device { kCpu, kGpu, kEightBitCores };

// From the forward kernel's name.
inline Device gpu_of(const std::string& kernel) {
  return kernel.find("-e4m3") == std::string::npos ? Device::kGpu : Device::kEightBitCores;
}

// The accuracy rule, on all that both passes wrote. The largest error against fp64 is at most twice
// that of plain attention in the input type, plus a few roundings of the terms summed. Infinities,
// NaNs and the zeros of unused rows match by position, and no padding is written. The rows of a
// sequence with a fault must be those of no sequence. Returns the first breach, or "".
std::string compare_with_reference(const Attention& attention, Device device = Device::kCpu);

}  // namespace fulmen::conformance
