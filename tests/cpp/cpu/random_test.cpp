// Seeded random problems that mix every feature.
#include <algorithm>
#include <random>

#include "reference.hpp"

namespace fulmen::cpu_test {
namespace {

class Dice {
 public:
  explicit Dice(uint32_t seed) : random_(seed) {}

  int between(int low, int high) { return low + static_cast<int>(random_() % (high - low + 1)); }
  bool one_in(int n) { return between(1, n) == 1; }
  template <class T>
  T pick(std::initializer_list<T> options) {
    return options.begin()[between(0, static_cast<int>(options.size()) - 1)];
  }

 private:
  std::mt19937 random_;
};

// Sequences may be empty, and may leave gaps before, between and after them.
void pack(Dice& dice, int sequences, int tokens, std::vector<int32_t>& offsets,
          std::vector<int32_t>& lengths) {
  for (int n = 0; n <= sequences; ++n) offsets.push_back(dice.between(0, tokens));
  std::sort(offsets.begin(), offsets.end());
  if (!dice.one_in(3)) offsets.front() = 0;
  if (!dice.one_in(3)) offsets.back() = tokens;
  if (dice.one_in(2)) return;
  for (int n = 0; n < sequences; ++n) {
    lengths.push_back(std::max(offsets[n + 1] - offsets[n] - dice.between(0, 9), 0));
  }
}

void add_ranges(Dice& dice, Case& c) {
  c.ranges_by_batch = dice.one_in(2);
  c.ranges_by_query = dice.one_in(2);
  const int count = (c.ranges_by_batch ? c.batch : 1) * (c.ranges_by_query ? c.queries : 1);
  // Short ranges leave holes: keys that no query sees between keys that some do.
  const int longest = dice.one_in(3) ? 6 : c.keys + 9;
  for (int i = 0; i < count; ++i) {
    const int begin = dice.between(-3, c.keys * 2 / 3);
    c.ranges.push_back(dice.one_in(40) ? std::numeric_limits<int32_t>::min() : begin);
    c.ranges.push_back(dice.one_in(40) ? std::numeric_limits<int32_t>::max()
                                       : begin + dice.between(-1, longest));
  }
}

Case with_random_features(Case c, Dice& dice) {
  const auto anchor = [&] { return dice.pick({FULMEN_BOTTOM_RIGHT, FULMEN_TOP_LEFT}); };
  c.dtype = dice.pick({FULMEN_FLOAT32, FULMEN_FLOAT32, FULMEN_FLOAT16, FULMEN_BFLOAT16});
  if (dice.one_in(2)) c.right = {anchor(), dice.one_in(2) ? 0 : dice.between(-9, c.keys / 2)};
  if (dice.one_in(3)) c.left = {anchor(), dice.between(-2, c.keys)};
  if (dice.one_in(3)) c.scale = dice.pick({0.0F, -0.3F, 0.05F, 1.0F});
  if (c.batch == 1 && dice.one_in(2)) {
    const int sequences = dice.between(1, 4);
    pack(dice, sequences, c.queries, c.q_offsets, c.q_lengths);
    pack(dice, sequences, c.keys, c.k_offsets, c.k_lengths);
  }
  if (dice.one_in(3)) add_ranges(dice, c);
  c.has_dlse = dice.one_in(2);
  c.from_lse = dice.one_in(4);
  c.mixed_storage = dice.one_in(2);
  c.threads = dice.between(0, 3);
  return c;
}

void check_random_cases(uint32_t count, const std::function<Case(Dice&)>& shape) {
  for (uint32_t seed = 0; seed < count; ++seed) {
    Dice dice(seed);
    Case c = with_random_features(shape(dice), dice);
    c.seed = seed;
    Attention attention(c);
    if (dice.one_in(2)) poison_unused_rows(attention);
    attention.run_both();
    ASSERT_TRUE(matches_reference(attention));
  }
}

TEST_P(EveryIsa, ShortSequencesOfAnyHeadDims) {
  check_random_cases(120, [](Dice& dice) {
    const auto dim = [&] {
      return dice.one_in(2) ? dice.pick({1, 16, 64, 128, 192, 256}) : dice.between(1, 90);
    };
    const int kv_heads = dice.between(1, 2);
    return Case{.batch = dice.between(1, 2),
                .queries = dice.between(1, 26),
                .keys = dice.between(1, 55),
                .heads = kv_heads * dice.pick({1, 1, 3}),
                .kv_heads = kv_heads,
                .qk_dim = dim(),
                .v_dim = dim()};
  });
}

TEST_P(EveryIsa, SequencesOfSeveralTiles) {
  check_random_cases(50, [](Dice& dice) {
    return Case{.queries = dice.between(60, 280),
                .keys = dice.between(60, 300),
                .heads = dice.pick({1, 1, 2, 3}),
                .qk_dim = dice.between(1, 20),
                .v_dim = dice.between(1, 20)};
  });
}

// From 1024 keys on, a few tiles of rows are shared among tasks by splitting their keys.
TEST_P(EveryIsa, FewQueriesOnManyKeys) {
  check_random_cases(40, [](Dice& dice) {
    return Case{.batch = dice.between(1, 2),
                .queries = dice.pick({1, 1, 2, 5}),
                .keys = dice.between(900, 1700),
                .heads = dice.pick({1, 2, 4, 7}),
                .qk_dim = dice.between(1, 20),
                .v_dim = dice.between(1, 20)};
  });
}

// The largest tiles are chosen only where there are many of them.
TEST_P(EveryIsa, LargestTilesOfRows) {
  check_random_cases(4, [](Dice& dice) {
    return Case{.queries = dice.between(130, 300),
                .keys = dice.between(2, 9),
                .heads = 128,
                .kv_heads = 64,
                .qk_dim = 3,
                .v_dim = 2};
  });
}

TEST_P(EveryIsa, LargestBlocksOfKeys) {
  check_random_cases(6, [](Dice& dice) {
    return Case{.queries = dice.between(2, 9),
                .keys = dice.between(257, 600),
                .heads = 32,
                .kv_heads = 32,
                .qk_dim = 3,
                .v_dim = 2};
  });
}

TEST_P(EveryIsa, GroupsLargerThanATile) {
  check_random_cases(4, [](Dice& dice) {
    return Case{.queries = dice.between(2, 4),
                .keys = dice.between(20, 90),
                .heads = dice.between(257, 300),
                .qk_dim = 5,
                .v_dim = 3};
  });
}

// One NaN reaches exactly the results that the formula gives it to: a hidden pair's weight of zero
// never meets it.
TEST_P(EveryIsa, NaNSpreadsAlongVisiblePairsOnly) {
  for (uint32_t seed = 0; seed < 48; ++seed) {
    Dice dice(seed);
    Attention attention({.dtype = kDtypes.at(seed % 3),
                         .queries = dice.pick({2, 3, 70}),
                         .keys = 70,
                         .qk_dim = 5,
                         .v_dim = 18,
                         .left = {FULMEN_BOTTOM_RIGHT, dice.between(0, 20)},
                         .right = kCausal,
                         .seed = seed});
    Array& input =
        *std::array{&attention.q, &attention.k, &attention.v, &attention.dout}.at(seed % 4);
    Values values = input.values();
    const int last = static_cast<int>(values.size()) - 1;
    values.at(last - dice.between(0, std::min(last, 100))) = kNaN;
    input.assign(values);
    attention.run_both();
    ASSERT_TRUE(matches_reference(attention));
  }
}

}  // namespace
}  // namespace fulmen::cpu_test
