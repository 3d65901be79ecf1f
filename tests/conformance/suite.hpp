// Runs drawn problems on one back end, on several threads, and reports on standard output.
#pragma once

#include <array>
#include <chrono>
#include <string>
#include <vector>

#include "conformance/generator.hpp"

namespace fulmen::conformance {

inline constexpr std::array kSizesNames{"cpu", "emulator", "gpu"};

struct Suite {
  std::string name;  // An instruction set, or a family of GPU kernels.
  Backend backend;
  int device;
  Sizes sizes;
  // Problem n is drawn with seed n, from variants[n % variants.size()].
  std::vector<int> variants;
  std::vector<int> skipped;  // Variants whose problems are left out.
  int first;
  int problems;
  int jobs;
  std::chrono::seconds time_limit;  // For one step of one problem. Past it, the process exits.
  bool verbose;
  std::string command;  // That starts this program again.
};

// Whether every problem passed. It sets environment variables, so no other thread may be running.
bool run(const Suite& suite);

}  // namespace fulmen::conformance
