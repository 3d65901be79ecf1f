// What the CPU back end's tests share.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>

#include "conformance/reference.hpp"

namespace fulmen::conformance {

// Runs each test with FULMEN_CPU_ISA set to each instruction set that the processor has.
class EveryIsa : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { setenv("FULMEN_CPU_ISA", GetParam().c_str(), 1); }
  void TearDown() override { unsetenv("FULMEN_CPU_ISA"); }
};

// One of each way through a pass: few rows, many in fp32, and many in bf16.
struct Path {
  fulmen_dtype dtype;
  int queries;
};
inline std::array<Path, 3> paths(int few) {
  return {{{FULMEN_FLOAT32, few}, {FULMEN_FLOAT32, 40}, {FULMEN_BFLOAT16, 40}}};
}

// Every tensor that either pass writes.
inline std::vector<Values> all_results(const Attention& attention) {
  std::vector<Values> results;
  for (const Field& field : fields()) {
    if (field.is_written_by(FULMEN_FORWARD) || field.is_written_by(FULMEN_BACKWARD)) {
      results.push_back((attention.*field.array).values());
    }
  }
  return results;
}

inline testing::AssertionResult matches_reference(const Attention& attention) {
  const std::string breach = compare_with_reference(attention);
  if (breach.empty()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << breach << " (" << attention.c << ")";
}

}  // namespace fulmen::conformance
