// Inputs on which fused attention tends to go wrong.
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "cpu/support.hpp"

namespace fulmen::conformance {
namespace {

void fill(Array& array, double x) {
  array.fill([x](Index /*index*/) { return x; });
}

Values zeros_like(const Array& array) { return Values(array.values().size()); }

Values ramp_output(const Case& c) {
  Attention attention(c);
  attention.make_ramp();
  attention.forward();
  return attention.first_channel();
}

void check(Case c) {
  c.poison = Poison::kHidden;
  Attention attention(c);
  poison_unused_rows(attention);
  attention.run_both();
  EXPECT_TRUE(matches_reference(attention));
}

TEST_P(EveryIsa, ARowThatSeesNoKeyIsZero) {
  for (const fulmen_dtype dtype : kDtypes) {
    Attention attention({.dtype = dtype,
                         .queries = 4,
                         .keys = 4,
                         .ranges = {0, 1, 0, 2, 0, 0, 0, 4},
                         .ranges_by_query = true});
    attention.make_ramp();
    attention.run_both();
    EXPECT_EQ(attention.first_channel(), (Values{1, 1.5, 0, 2.5}));
    EXPECT_EQ(attention.lse.values(), (Values{0, std::log(2.0F), -kInfinity, std::log(4.0F)}));
    EXPECT_EQ(attention.row_max.values(), (Values{0, 0, -kInfinity, 0}));
    EXPECT_EQ(attention.row_sum.values(), (Values{1, 2, 0, 4}));
    EXPECT_TRUE(matches_reference(attention));
  }
}

// v and dout are constant along 1024 columns, so a plain running sum of dp rounds the same way a
// thousand times, and what is left of dp - delta is that drift.
TEST_P(EveryIsa, EqualTermsOfAWideHeadDoNotDrift) {
  Attention attention({.queries = 64, .keys = 2, .v_dim = 1024, .scale = 1.0F});
  attention.v.fill([](Index at) { return 1.3 + 0.4 * static_cast<double>(at[1]); });
  attention.dout.fill([](Index at) { return 1 + 0.013 * static_cast<double>(at[1]); });
  attention.run_both();
  EXPECT_TRUE(matches_reference(attention));
}

// Libraries differ on the sign of an empty row's lse.
TEST_P(EveryIsa, AnInfiniteLseMarksAnEmptyRow) {
  Attention hidden(
      {.queries = 2, .keys = 9, .ranges = {0, 9, 0, 0}, .ranges_by_query = true, .from_lse = true});
  hidden.run_both();
  for (const double mark : {kInfinity, -kInfinity}) {
    Attention marked({.queries = 2, .keys = 9, .from_lse = true});
    marked.forward();
    marked.lse.assign({marked.lse.values()[0], mark});
    marked.backward();
    EXPECT_EQ(marked.dq.values(), hidden.dq.values());
    EXPECT_EQ(marked.dk.values(), hidden.dk.values());
    EXPECT_EQ(marked.dv.values(), hidden.dv.values());
  }
}

// The first 128 keys of 200, with the statistics and output of all of them.
TEST_P(EveryIsa, StatisticsMayCoverMoreKeysThanTheCall) {
  Attention whole({.queries = 9, .keys = 200});
  whole.run_both();
  ASSERT_TRUE(matches_reference(whole));
  Attention part = whole;
  part.key_ranges = Attention({.ranges = {0, 128}}).key_ranges;
  part.backward();
  Values dk = whole.dk.values();
  std::fill(dk.begin() + ptrdiff_t{128} * 64, dk.end(), 0);
  EXPECT_EQ(part.dk.values(), dk);
}

TEST_P(EveryIsa, EmptyTensorsAndSequences) {
  for (const int dim : {64, 128, 256}) {
    check({.dtype = FULMEN_BFLOAT16,
           .queries = 3,
           .keys = 9,
           .qk_dim = dim,
           .v_dim = dim,
           .q_offsets = {0, 0, 3, 3},
           .k_offsets = {0, 2, 6, 9}});
  }
  check({.batch = 0, .queries = 5, .keys = 7});
  check({.queries = 0, .keys = 5});
  check({.queries = 3, .keys = 0});
  check({.queries = 3, .keys = 4, .heads = 0, .kv_heads = 0});
  check({.queries = 3, .keys = 4, .heads = 0, .kv_heads = 2});
  check({.queries = 3, .keys = 4, .q_offsets = {1}, .k_offsets = {2}});
}

TEST_P(EveryIsa, UnusedCacheSlotsHaveNoEffect) {
  for (const double junk : {kNaN, kInfinity}) {
    Attention attention(
        {.batch = 2, .keys = 128, .ranges = {0, 1, 0, 45}, .ranges_by_batch = true});
    const auto ramp = [&](Index i) {
      return i[1] < (i[0] == 0 ? 1 : 45) ? static_cast<double>(i[1] + 1) : junk;
    };
    attention.make_ramp();
    attention.k.fill(ramp);
    attention.v.fill(ramp);
    attention.run_both();
    EXPECT_EQ(attention.first_channel(), (Values{1, 23}));
    EXPECT_TRUE(matches_reference(attention));
  }
}

TEST_P(EveryIsa, TokensInNoSequenceAreZero) {
  Case c{.queries = 12, .keys = 12, .q_offsets = {0, 3, 8}, .k_offsets = {0, 3, 8}};
  check(c);
  c.q_lengths = c.k_lengths = {2, 4};
  check(c);
}

// Keys 10 to 29 lie between visible ones, so they are read, and their NaNs choose another path.
TEST_P(EveryIsa, WhatHiddenKeysHoldChangesNoBit) {
  for (const auto [dtype, queries] : paths(2)) {
    Case c{.dtype = dtype, .queries = queries, .keys = 50, .ranges_by_query = true};
    for (int i = 0; i < queries; i += 2) c.ranges.insert(c.ranges.end(), {0, 10, 30, 50});
    Attention clean(c);
    c.poison = Poison::kHidden;
    Attention poisoned(c);
    poison_unused_rows(poisoned);
    clean.run_both();
    poisoned.run_both();
    EXPECT_EQ(poisoned.results(), clean.results());
  }
}

TEST_P(EveryIsa, MoreBatchEntriesOrHeadsThanSixteenBitsCount) {
  check({.batch = 65537, .keys = 2, .qk_dim = 1, .v_dim = 1});
  check({.keys = 2, .heads = 65537, .kv_heads = 65537, .qk_dim = 1, .v_dim = 1});
}

// Only the pages that hold the rows are ever touched.
TEST_P(EveryIsa, RowsMayLieGigabytesApart) {
  constexpr int64_t kStride = int64_t{1} << 30;
  constexpr size_t kRowBytes = 64 * sizeof(uint16_t);
  constexpr size_t kBytes = 2 * kStride * sizeof(uint16_t) + kRowBytes;
  Attention compact({.dtype = FULMEN_FLOAT16,
                     .queries = 3,
                     .keys = 3,
                     .q_offsets = {0, 2, 3},
                     .k_offsets = {0, 2, 3}});
  compact.forward();
  Attention spread = compact;
  compact.backward();

  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  for (int64_t row = 0; row < 3; ++row) {
    std::memcpy(static_cast<uint16_t*>(memory) + row * kStride,
                static_cast<uint16_t*>(compact.dout.data()) + row * 64, kRowBytes);
  }
  fulmen_problem problem = spread.problem(FULMEN_BACKWARD);
  fulmen_arguments arguments = spread.arguments(FULMEN_BACKWARD);
  problem.dout.strides[1] = kStride;
  arguments.dout = memory;
  run(problem, arguments);
  munmap(memory, kBytes);
  EXPECT_EQ(spread.results(), compact.results());
}

TEST_P(EveryIsa, StridesChangeNoBit) {
  for (const auto [dtype, queries] : {Path{FULMEN_FLOAT32, 9},
                                      {FULMEN_FLOAT16, 9},
                                      {FULMEN_BFLOAT16, 9},
                                      {FULMEN_BFLOAT16, 19}}) {
    Attention compact(
        {.dtype = dtype, .batch = 2, .queries = queries, .keys = 70, .heads = 3, .qk_dim = 18});
    const Attention blank = compact;
    compact.run_both();
    for (uint32_t seed = 0; seed < 8; ++seed) {
      Dice dice(seed);
      Attention strided = blank;
      for (Array* array : {&strided.q, &strided.k, &strided.v, &strided.dout, &strided.out,
                           &strided.dq, &strided.dk, &strided.dv}) {
        const Values values = array->values();
        *array = Array(dtype, array->shape(), draw_storage(dice));
        array->assign(values);
      }
      strided.run_both();
      EXPECT_EQ(strided.results(), compact.results()) << "seed " << seed;
    }
  }
}

TEST_P(EveryIsa, InputsMayBeBroadcast) {
  Attention attention({.batch = 2, .queries = 9, .keys = 9, .heads = 3, .kv_heads = 3});
  for (int axis = 0; axis < 4; ++axis) attention.dout.broadcast(axis);
  attention.k.broadcast(0);
  attention.v.broadcast(2);
  attention.run_both();
  EXPECT_TRUE(matches_reference(attention));
}

TEST_P(EveryIsa, BandsKeepTheirAlignment) {
  constexpr fulmen_bound kTopLeft{FULMEN_TOP_LEFT, 0};
  EXPECT_EQ(ramp_output({.queries = 2, .keys = 5, .right = kTopLeft}), (Values{1, 1.5}));
  EXPECT_EQ(ramp_output({.queries = 2, .keys = 5, .right = kCausal}), (Values{2.5, 3}));
  EXPECT_EQ(ramp_output({.queries = 5, .keys = 2, .right = kTopLeft}),
            (Values{1, 1.5, 1.5, 1.5, 1.5}));
  EXPECT_EQ(ramp_output({.queries = 5, .keys = 2, .right = kCausal}), (Values{0, 0, 0, 1, 1.5}));
  EXPECT_EQ(ramp_output({.queries = 5, .keys = 5, .left = {FULMEN_TOP_LEFT, 2}, .right = kCausal}),
            (Values{1, 1.5, 2, 3, 4}));
}

TEST_P(EveryIsa, LseAloneHasAGradient) {
  Attention attention({.queries = 5, .keys = 5, .has_dlse = true});
  fill(attention.dout, 0);
  fill(attention.dlse, 1);
  attention.run_both();
  EXPECT_TRUE(matches_reference(attention));
  EXPECT_NE(attention.dq.values(), zeros_like(attention.dq));
  EXPECT_EQ(attention.dv.values(), zeros_like(attention.dv));
}

// Scores reach 1e30, where the last place is 1e23: a recomputed score that differed from the saved
// maximum by one bit would have weight 0 or infinity.
TEST_P(EveryIsa, TheLargestScoreHasWeightExactlyOne) {
  for (const auto [dtype, queries] : paths(1)) {
    for (const float scale : {1e29F, -1e29F}) {
      Attention attention(
          {.dtype = dtype, .queries = queries, .keys = 150, .qk_dim = 37, .scale = scale});
      attention.run_both();
      EXPECT_EQ(attention.row_sum.values(), Values(queries, 1));
      EXPECT_EQ(attention.dq.values(), zeros_like(attention.dq));
      EXPECT_EQ(attention.dk.values(), zeros_like(attention.dk));
      EXPECT_TRUE(matches_reference(attention));
    }
  }
}

// lse alone would lose the sum of 4 to rounding, and with it the gradients.
TEST_P(EveryIsa, EqualScoresOfAnySizeShareTheWeight) {
  struct Sizes {
    fulmen_dtype dtype;
    double q;
    double k;
  };
  for (const auto [dtype, q, k] :
       {Sizes{FULMEN_BFLOAT16, 133120, 133120}, Sizes{FULMEN_BFLOAT16, 64, -64},
        Sizes{FULMEN_FLOAT16, 200, 200}, Sizes{FULMEN_FLOAT32, 0x1p60, -0x1p60}}) {
    Attention attention({.dtype = dtype, .keys = 4});
    attention.make_ramp();
    fill(attention.q, q);
    fill(attention.k, k);
    fill(attention.dout, 1);
    attention.run_both();
    EXPECT_EQ(attention.first_channel(), Values{2.5});
    EXPECT_EQ(attention.lse.values(), Values{static_cast<float>(8 * q * k + std::log(4.0))});
    EXPECT_EQ(attention.dv.values(), Values(size_t{4} * 64, 0.25));
  }
}

// Two keys score 0 and the rest -12. Rounding the weighted sum before dividing it gives a mean
// error of a quarter of the last place, which is 1/64 here.
TEST_P(EveryIsa, OutputIsRoundedWithoutBias) {
  Attention attention(
      {.dtype = FULMEN_BFLOAT16, .keys = 64, .heads = 64, .kv_heads = 64, .qk_dim = 1});
  fill(attention.q, 1);
  attention.k.fill([](Index i) { return i[1] < 2 ? 0 : -12; });
  Values v = attention.v.values();
  for (double& x : v) x = round_to(FULMEN_BFLOAT16, x / 2 - 3);
  attention.v.assign(v);
  attention.forward();

  const Values out = attention.out.values();
  double error = std::accumulate(out.begin(), out.end(), 0.0);
  for (size_t i = 0; i < v.size(); ++i) {
    error -= v[i] * (i < 2 * out.size() ? 1 : std::exp(-12.0)) / (2 + 62 * std::exp(-12.0));
  }
  EXPECT_LT(std::abs(error / static_cast<double>(out.size())), 0.05 / 64);
}

// Two keys of equal weight hold each value of the type and the next, so their mean is a tie. A key
// alone passes every value through, infinities and NaN included.
TEST_P(EveryIsa, EverySixteenBitValueIsReadAndRoundedToEven) {
  for (const fulmen_dtype dtype : {FULMEN_FLOAT16, FULMEN_BFLOAT16}) {
    for (const int keys : {1, 2}) {
      Attention attention({.dtype = dtype, .batch = 256, .keys = keys, .qk_dim = 1, .v_dim = 256});
      fill(attention.q, 0);
      attention.v.fill([&](Index i) { return decode(dtype, i[0] * 256 + i[3] + i[1]); });
      attention.forward();
      const Values out = attention.out.values();
      for (int bits = 0; bits < 65536; ++bits) {
        const double sum = decode(dtype, bits) + (keys == 2 ? decode(dtype, bits + 1) : 0);
        const double want = round_to(dtype, round_to(FULMEN_FLOAT32, sum) / keys);
        ASSERT_TRUE(out[bits] == want || (std::isnan(out[bits]) && std::isnan(want)))
            << "bits " << bits << " gave " << out[bits] << ", not " << want;
      }
    }
  }
}

// dv is the sum of 2 x 40000, which is past the largest fp16.
TEST_P(EveryIsa, GradientsThatOverflowTheTypeAreInfinite) {
  Attention attention({.dtype = FULMEN_FLOAT16, .queries = 2});
  fill(attention.dout, -40000);
  attention.run_both();
  EXPECT_EQ(attention.dv.values(), Values(64, -kInfinity));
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
}  // namespace fulmen::conformance
