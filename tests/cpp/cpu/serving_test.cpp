// Caches and decoding: what the conformance suite's problems are too small or too varied to show.
#include "conformance/cache.hpp"
#include "conformance/invariance.hpp"
#include "cpu/support.hpp"
#include "fulmen/fulmen.hpp"

namespace fulmen::conformance {
namespace {

Case decoding(std::vector<int32_t> keys, int heads, int kv_heads) {
  return {.batch = static_cast<int>(keys.size()),
          .keys = std::ranges::max(keys),
          .heads = heads,
          .kv_heads = kv_heads,
          .qk_dim = 16,
          .v_dim = 16,
          .right = kCausal,
          .forward_only = true,
          .cache = {.is_present = true, .keys = keys, .paging = Paging::kTable, .page_size = 16}};
}

// The threads decide how many heads of k a task takes: here from all seven down to one.
TEST_P(EveryIsa, DecodingRepeatsBitForBitOnAnyThreads) {
  Case tree = decoding({1100, 30}, 7, 7);
  tree.queries = tree.recent_keys = 3;
  tree.recent_mask = {FULMEN_BOOL, {true, false, true, true}};
  tree.alibi = FULMEN_ALIBI_LINEAR;
  tree.has_sinks = true;
  tree.weights = {FULMEN_FLOAT32};
  for (const Case& c : {decoding({1100, 30}, 14, 7), tree}) {
    const Attention fresh(c);
    Attention alone = fresh;
    alone.c.threads = 1;
    alone.forward();
    EXPECT_TRUE(matches_reference(alone));
    for (const int threads : {2, 5}) {
      Attention shared = fresh;
      shared.c.threads = threads;
      shared.forward();
      EXPECT_TRUE(shared.out == alone.out && shared.lse == alone.lse) << threads << " threads";
    }
  }
}

// Alone, tasks share the long sequence's keys. Among 63 others, one task takes all its splits.
TEST_P(EveryIsa, ABatchInvariantSequenceHasTheSameBitsAlone) {
  for (const auto [dtype, queries] : {Path{FULMEN_FLOAT32, 1},
                                      {FULMEN_FLOAT32, 16},
                                      {FULMEN_FLOAT32, 300},
                                      {FULMEN_BFLOAT16, 1},
                                      {FULMEN_BFLOAT16, 16}}) {
    std::vector<int32_t> keys(64, 5);
    keys[40] = 4096;
    Case c = decoding(keys, 2, 1);
    c.dtype = dtype;
    c.batch = 1;
    c.q_offsets = {0};
    for (int n = 0; n < 64; ++n) c.q_offsets.push_back(c.q_offsets[n] + (n == 40 ? queries : 1));
    c.queries = c.q_offsets.back();
    c.batch_invariant = true;
    c.threads = 1;
    Attention batch(c);
    const Sequence sequence = c.sequences()[40];
    Attention alone = isolate(batch, sequence);
    alone.c.threads = 3;
    batch.forward();
    alone.forward();
    EXPECT_EQ(compare_with_alone(batch, sequence, alone), "");
  }
}

TEST(CpuCache, TheWorkspaceDoesNotFollowThePoolOrTheCapacity) {
  fulmen_problem problem = Attention(decoding({100, 200}, 8, 2)).problem(FULMEN_FORWARD);
  const auto bytes = [&](int64_t pages) {
    problem.k.shape[0] = problem.v.shape[0] = problem.page_table.shape[1] = pages;
    return Plan(problem).workspace_bytes();
  };
  EXPECT_EQ(bytes(1 << 25), bytes(1 << 12));
  EXPECT_LT(bytes(1 << 25), size_t{4} << 20);
}

// The suite's checks of a cache are worth having only if these fail them.
TEST(CpuCache, TheSuiteFindsAWrongOrAStrayWrite) {
  Case c = decoding({20, 40}, 2, 2);
  c.cache.new_tokens = 1;
  c.rotary.pairs = 4;
  const Attention before(c);
  Attention after = before;
  EXPECT_NE(compare_caches(before, after), "");
  after.forward();
  EXPECT_EQ(compare_caches(before, after), "");
  for (const int key : {0, 19}) {
    Attention spoilt = after;
    spoilt.v.set(find_key(after, 0, key), 7);
    EXPECT_NE(compare_caches(before, spoilt), "");
  }
}

}  // namespace
}  // namespace fulmen::conformance
