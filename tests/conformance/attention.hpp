// Describes attention problems and runs them through the C ABI.
#pragma once

#include <limits>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "conformance/array.hpp"

namespace fulmen::conformance {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
constexpr fulmen_bound kCausal{FULMEN_BOTTOM_RIGHT, 0};
inline constexpr std::array kDtypes{FULMEN_FLOAT32, FULMEN_FLOAT16, FULMEN_BFLOAT16};

// What the forward pass writes beside out. With kNone there is no backward pass.
enum class Saved { kAll, kWhatBackwardReads, kNone };

// With kOutsideSequences, the tokens in no packed sequence hold NaN. With kHidden, so does every
// other row that takes part in no visible pair, which only the CPU promises to ignore.
enum class Poison { kNone, kOutsideSequences, kHidden };

struct Case {
  bool has_work() const {
    return batch > 0 && heads > 0 && queries > 0 && keys > 0 && q_offsets.size() != 1;
  }
  bool has_backward() const { return saved != Saved::kNone; }
  bool has_lse(fulmen_pass pass) const { return has_backward() && (from_lse || saves_all(pass)); }
  bool has_max_and_sum(fulmen_pass pass) const {
    return has_backward() && (!from_lse || saves_all(pass));
  }
  bool saves_all(fulmen_pass pass) const { return pass == FULMEN_FORWARD && saved == Saved::kAll; }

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
  Saved saved = Saved::kAll;
  bool deterministic = false;
  // If set, q and k hold small integers, and their first channels add this to every dot product.
  // With a power of two for the scale, scores of any size are then exact in fp32.
  std::optional<int> score_shift;
  bool mixed_storage = false;
  bool broadcast = false;  // Some axes of the inputs have stride 0.
  Poison poison = Poison::kNone;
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

  // On the CPU.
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
  Array q_offsets, k_offsets, q_lengths, k_lengths, key_ranges;
};

// Runs on a misaligned workspace full of NaN, and throws if the library refuses or leaves it.
void run(const fulmen_problem& problem, fulmen_arguments arguments);

// The values of FULMEN_CPU_ISA that this processor must take.
std::vector<std::string> instruction_sets();

}  // namespace fulmen::conformance
