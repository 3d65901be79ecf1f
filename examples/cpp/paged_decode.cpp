// Decodes a ragged batch through a paged KV cache on the CPU, checked against the formula. One plan
// serves every step. Each run appends a token to every sequence and attends to all that it has.
#include <cmath>
#include <cstdio>
#include <exception>
#include <fulmen/fulmen.hpp>
#include <vector>

namespace {

constexpr int64_t kSequences = 3, kHeads = 8, kKeyHeads = 2, kDim = 64;
constexpr int64_t kPages = 16, kPageSize = 16, kColumns = 4;  // A sequence may reach 64 tokens.

// A model would compute these. `kind` tells q, k and v apart.
float value(int kind, int64_t sequence, int64_t token, int64_t head, int64_t d) {
  return static_cast<float>(std::sin((kind + 1) * (d + 1) * (token + 1) + 5 * sequence + head));
}

// [sequences, 1, heads, dim]: the next token of each sequence.
std::vector<float> next_tokens(int kind, const std::vector<int32_t>& lengths, int64_t heads) {
  std::vector<float> all(kSequences * heads * kDim);
  for (int64_t i = 0; i < kSequences * heads * kDim; ++i) {
    const int64_t sequence = i / kDim / heads;
    all[i] = value(kind, sequence, lengths[sequence], i / kDim % heads, i % kDim);
  }
  return all;
}

// Column 0 of the output for a sequence's token.
double by_formula(int64_t sequence, int64_t token, int64_t head) {
  const int64_t key_head = head / (kHeads / kKeyHeads);
  double weights = 0;
  double sum = 0;
  for (int64_t key = 0; key <= token; ++key) {
    double score = 0;
    for (int64_t d = 0; d < kDim; ++d) {
      score += double{value(0, sequence, token, head, d)} * value(1, sequence, key, key_head, d);
    }
    const double weight = std::exp(score / std::sqrt(kDim));
    weights += weight;
    sum += weight * value(2, sequence, key, key_head, 0);
  }
  return sum / weights;
}

fulmen::Problem describe() {
  using fulmen::compact;
  fulmen::Problem problem;  // For a GPU, set `device` and give the runs device pointers.
  problem.q = problem.out = compact(FULMEN_FLOAT32, {kSequences, 1, kHeads, kDim});
  problem.k = problem.v = compact(FULMEN_FLOAT32, {kPages, kPageSize, kKeyHeads, kDim});
  problem.new_k = problem.new_v = compact(FULMEN_FLOAT32, {kSequences, 1, kKeyHeads, kDim});
  problem.cache_lengths = compact(FULMEN_INT32, {kSequences});
  problem.page_table = compact(FULMEN_INT32, {kSequences, kColumns});
  return problem;
}

// Returns how many values are wrong.
int decode() {
  const fulmen::Plan plan(describe());
  std::vector<char> workspace(plan.workspace_bytes());
  // What no sequence uses may hold anything.
  std::vector<float> k(kPages * kPageSize * kKeyHeads * kDim, NAN);
  std::vector<float> v = k;
  std::vector<int32_t> table(kSequences * kColumns, -1);
  std::vector<int32_t> lengths(kSequences, 0);
  std::vector<float> out(kSequences * kHeads * kDim);
  int32_t free_pages = kPages;
  int wrong = 0;

  for (int step = 0; step < 50; ++step) {
    if (step == 20) lengths[1] = 0;  // A request ends, and a new one takes its place.
    for (int64_t n = 0; n < kSequences; ++n) {
      if (lengths[n] % kPageSize == 0) table[n * kColumns + lengths[n] / kPageSize] = --free_pages;
    }
    const std::vector<float> q = next_tokens(0, lengths, kHeads);
    const std::vector<float> new_k = next_tokens(1, lengths, kKeyHeads);
    const std::vector<float> new_v = next_tokens(2, lengths, kKeyHeads);

    fulmen::Arguments arguments;
    arguments.q = q.data();
    arguments.k = k.data();
    arguments.v = v.data();
    arguments.new_k = new_k.data();
    arguments.new_v = new_v.data();
    arguments.cache_lengths = lengths.data();
    arguments.page_table = table.data();
    arguments.out = out.data();
    arguments.workspace = workspace.data();
    arguments.workspace_bytes = workspace.size();
    plan.run(arguments);

    for (int64_t row = 0; row < kSequences * kHeads; ++row) {
      const double exact = by_formula(row / kHeads, lengths[row / kHeads], row % kHeads);
      wrong += std::abs(out[row * kDim] - exact) < 1e-5 ? 0 : 1;
    }
    for (int32_t& length : lengths) ++length;
  }
  return wrong;
}

}  // namespace

int main() try {
  const int wrong = decode();
  std::printf("Fulmen %s: %d wrong values\n", fulmen_version(), wrong);
  return wrong == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "fulmen: %s\n", error.what());
  return 1;
}
