// Describes attention problems and runs them through the C ABI.
#pragma once

#include <gtest/gtest.h>

#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "array.hpp"

namespace fulmen::cpu_test {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
constexpr fulmen_bound kCausal{FULMEN_BOTTOM_RIGHT, 0};
inline constexpr std::array kDtypes{FULMEN_FLOAT32, FULMEN_FLOAT16, FULMEN_BFLOAT16};

struct Case {
  fulmen_dtype dtype = FULMEN_FLOAT32;
  int batch = 1;
  int queries = 1;
  int keys = 1;
  int heads = 1;
  int kv_heads = 1;
  int qk_dim = 64;
  int v_dim = 64;
  fulmen_bound left{};
  fulmen_bound right{};
  std::optional<float> scale;
  std::vector<int32_t> q_offsets;
  std::vector<int32_t> k_offsets;
  std::vector<int32_t> q_lengths;
  std::vector<int32_t> k_lengths;
  std::vector<int32_t> ranges;  // (begin, end) for each batch entry and query that has its own.
  bool ranges_by_batch = false;
  bool ranges_by_query = false;
  bool has_dlse = false;
  bool from_lse = false;  // The backward pass gets lse in place of row_max and row_sum.
  bool mixed_storage = false;
  int threads = 0;
  uint32_t seed = 1;
};

std::ostream& operator<<(std::ostream& text, const Case& c);

// The tensors of one case: inputs random, outputs NaN.
struct Attention {
  explicit Attention(Case description);

  // q = 0 and v[j] = j + 1, so that an output row is the mean of j + 1 over the keys that it sees.
  void make_ramp();

  fulmen_problem problem(fulmen_pass pass) const;
  fulmen_arguments arguments(fulmen_pass pass);
  void forward();
  void backward();
  void run_both();

  // The first channel of each row of out.
  Values first_channel() const;
  std::vector<Values> results() const;

  Case c;
  fulmen_parallel_for parallel_for = nullptr;
  Array q, k, v, dout, dlse;
  Array out, lse, row_max, row_sum, dq, dk, dv;
};

size_t workspace_bytes(const fulmen_problem& problem);

// Runs on a misaligned workspace full of NaN, and throws if the library refuses or leaves it.
void run(const fulmen_problem& problem, fulmen_arguments arguments);

// Runs each test with FULMEN_CPU_ISA set to each instruction set that the processor has.
class EveryIsa : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
  void TearDown() override;
};

}  // namespace fulmen::cpu_test
