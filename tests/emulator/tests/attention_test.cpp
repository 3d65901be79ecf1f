// A sample of the attention kernels: every tile shape and role, on sizes that end inside a tile.
#include "cpu/reference.hpp"
#include "gpu/support.hpp"
#include "tests/gpu.hpp"

namespace fulmen::gpu_test {
namespace {

using cpu_test::Case;
using cpu_test::kCausal;

struct Sample {
  const char* name;
  Case c;
};

std::ostream& operator<<(std::ostream& text, const Sample& sample) { return text << sample.c; }

// Some rows see nothing, and some tiles of keys are seen by no row.
std::vector<int32_t> sliding_ranges(int queries) {
  std::vector<int32_t> ranges;
  for (int query = 0; query < queries; ++query) {
    ranges.insert(ranges.end(), {query / 2 - 3, query % 17 == 0 ? 0 : query / 2 + 60});
  }
  return ranges;
}

std::vector<Sample> samples() {
  constexpr fulmen_dtype kHalf = FULMEN_FLOAT16;
  constexpr fulmen_dtype kBrain = FULMEN_BFLOAT16;
  // The numbers are the batch, queries, keys, heads, KV heads and the two head dims.
  const auto of = [](fulmen_dtype dtype, std::array<int, 7> n, Case c = {}) {
    c.dtype = dtype;
    std::tie(c.batch, c.queries, c.keys, c.heads, c.kv_heads, c.qk_dim, c.v_dim) =
        std::tuple_cat(n);
    return c;
  };
  // clang-format off
  return {
      {"Dense64", of(kBrain, {2, 380, 270, 2, 2, 64, 64})},
      {"Causal128", of(kHalf, {1, 390, 520, 4, 2, 128, 128}, {.right = kCausal, .has_dlse = true})},
      {"Window192", of(kBrain, {1, 330, 300, 3, 3, 192, 128},
                       {.left = {FULMEN_BOTTOM_RIGHT, 90}, .right = kCausal})},
      {"Dense256", of(kHalf, {2, 140, 250, 2, 1, 256, 256}, {.from_lse = true})},
      {"Packed", of(kBrain, {1, 400, 420, 2, 1, 96, 80},
                    {.right = kCausal, .q_offsets = {3, 150, 150, 170, 390},
                     .k_offsets = {0, 260, 270, 270, 420}, .k_lengths = {257, 10, 0, 131}})},
      {"Ranges", of(kHalf, {2, 200, 400, 2, 2, 40, 64},
                    {.ranges = sliding_ranges(200), .ranges_by_query = true})},
      {"RepackedWithNegativeScale", of(kBrain, {2, 70, 150, 2, 1, 33, 21},
                                       {.scale = -0.3F, .mixed_storage = true})},
  };
  // clang-format on
}

class Attention : public testing::TestWithParam<Sample> {};

TEST_P(Attention, MatchesTheReferenceInAnyOrder) {
  for (const char* seed : {"1", "2"}) {
    const test::ScopedVariable variable("FULMEN_EMULATOR_SEED", seed);
    cpu_test::Attention attention(GetParam().c);
    const std::string kernel = run(attention, FULMEN_FORWARD);
    run(attention, FULMEN_BACKWARD);

    ASSERT_TRUE(matches_reference(attention)) << kernel << ", emulator seed " << seed;
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, Attention, testing::ValuesIn(samples()),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace fulmen::gpu_test
