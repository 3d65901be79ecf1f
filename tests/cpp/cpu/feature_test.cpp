// What the CPU promises of masks, score terms and 8-bit inputs beyond the conformance suite.
#include <sys/mman.h>

#include <cmath>
#include <cstring>

#include "cpu/support.hpp"

namespace fulmen::conformance {
namespace {

// A word of the map holds 32 cells, which is 2048 keys, and a task builds as many lines.
TEST(CpuTileMap, ServesSequencesLongerThanAWord) {
  for (const auto& [queries, keys] : {std::pair{66, 2300}, std::pair{2300, 66}}) {
    const Case plain{.queries = queries, .keys = keys, .qk_dim = 2, .v_dim = 2};
    std::vector<Case> cases(4, plain);
    cases[0].key_ranges = {.pairs = 2};
    cases[1].hidden_queries = {.pairs = 2};
    cases[2].mask = {FULMEN_BIT};
    cases[3].blocks = {.queries = 48, .keys = 96, .partial = 2};
    for (const Case& c : cases) {
      Attention attention(c);
      attention.run_both();
      EXPECT_TRUE(matches_reference(attention));
    }
  }
}

// A run's own map leaves out what the band hides, and the map decides where windows start.
TEST(CpuTileMap, BuiltAheadItChangesNoBit) {
  for (uint32_t seed = 0; seed < 4; ++seed) {
    Case c{.queries = 600,
           .keys = 700,
           .qk_dim = 2,
           .v_dim = 2,
           .left = {FULMEN_BOTTOM_RIGHT, 200},
           .right = kCausal,
           .seed = seed,
           .mask = {FULMEN_BOOL}};
    Attention own(c);
    c.has_tile_map = true;
    Attention ahead(c);
    own.run_both();
    ahead.run_both();
    EXPECT_EQ(all_results(ahead), all_results(own));
  }
}

// Every query sees the first and the last 256 of 768 keys. Reading one between them would fault.
TEST(CpuTileMap, KeysInAHoleAreNeverRead) {
  constexpr size_t kThird = sizeof(float) * 256 * 64;
  for (const int queries : {1, 40}) {
    Attention attention({.queries = queries, .keys = 768, .mask = {FULMEN_BOOL}});
    attention.mask.fill([](Index i) { return i[3] / 256 != 1; });
    attention.v = attention.k;
    void* memory =
        mmap(nullptr, 3 * kThird, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ASSERT_NE(memory, MAP_FAILED);
    std::memcpy(memory, attention.k.data(), 3 * kThird);
    ASSERT_EQ(mprotect(static_cast<char*>(memory) + kThird, kThird, PROT_NONE), 0);
    for (const fulmen_pass pass : {FULMEN_FORWARD, FULMEN_BACKWARD}) {
      fulmen_arguments arguments = attention.arguments(pass);
      arguments.k = arguments.v = memory;
      run(attention.problem(pass), arguments);
    }
    munmap(memory, 3 * kThird);
    EXPECT_TRUE(matches_reference(attention));
  }
}

TEST_P(EveryIsa, WhatAMaskHidesChangesNoBit) {
  for (const auto [dtype, queries] : paths(2)) {
    Case c{.dtype = dtype,
           .queries = queries,
           .keys = 150,
           .qk_dim = 5,
           .v_dim = 5,
           .mask = {FULMEN_BOOL},
           .softcap = 2,
           .bias = {.dtype = FULMEN_FLOAT32, .gradient = FULMEN_FLOAT32},
           .dropout = 0.25,
           .weights = {FULMEN_FLOAT32}};
    const auto results = [&](Poison poison) {
      c.poison = poison;
      Attention attention(c);
      attention.mask.fill([](Index i) { return i[2] % 7 != 1 && i[3] % 5 != 2 && i[2] != i[3]; });
      poison_unused_rows(attention);
      attention.run_both();
      return all_results(attention);
    };
    EXPECT_EQ(results(Poison::kHidden), results(Poison::kNone));
  }
}

// Every term is near 1e29, so a recomputed score that was off by one bit would have weight 0 or
// infinity.
TEST_P(EveryIsa, TermsAreRecomputedBitForBit) {
  for (const auto [dtype, queries] : paths(1)) {
    Attention attention(
        {.dtype = dtype,
         .queries = queries,
         .keys = 150,
         .qk_dim = 37,
         .v_dim = 3,
         .left = {FULMEN_BOTTOM_RIGHT, 75},
         .scale = 1e29F,
         .softcap = 9e29F,
         .alibi = FULMEN_ALIBI_SQRT,
         .bias = {.dtype = FULMEN_BFLOAT16, .scale = 1e29F, .gradient = FULMEN_FLOAT32},
         .relative_bias = {.dtype = FULMEN_FLOAT32, .length = 51},
         .weights = {FULMEN_FLOAT32, {true, true, true, false}}});
    attention.alibi_slopes.assign({1e28});
    attention.relative_bias.fill([](Index i) { return 1e29 * std::sin(i[2]); });
    attention.dout.fill([](Index /*index*/) { return 1; });
    attention.run_both();
    EXPECT_EQ(attention.weights.values(), Values(queries, 1));
    EXPECT_EQ(attention.dbias.values(), Values(size_t{150} * queries));
    double dv = 0;
    for (const double x : attention.dv.values()) dv += x;
    EXPECT_EQ(dv, 3 * queries);
  }
}

// With one key, the row's maximum is its score.
TEST_P(EveryIsa, SoftcapIsAccurateAtEverySize) {
  constexpr int kQueries = 4000;
  for (const float cap : {1e-20F, 30.0F, 3e38F}) {
    Attention attention({.queries = kQueries, .qk_dim = 1, .v_dim = 1, .scale = 1, .softcap = cap});
    attention.k.assign({1});
    // Half span the exponents, and half lie where the two forms of tanh meet.
    attention.q.fill([&](Index i) {
      const double t = static_cast<double>(i[1]) / kQueries;
      return (i[1] % 4 < 2 ? 1 : -1) * (i[1] % 2 == 0 ? std::exp2(240 * t - 120) : 1.1 * t * cap);
    });
    attention.forward();
    const Values scores = attention.q.values();
    const Values capped = attention.row_max.values();
    for (int i = 0; i < kQueries; ++i) {
      const double want = cap * std::tanh(scores[i] / cap);
      ASSERT_NEAR(capped[i], want, std::ldexp(4, std::ilogb(want) - 23)) << "cap " << cap;
    }
  }
}

// A key alone passes every value through, infinities and NaN included.
TEST_P(EveryIsa, EveryEightBitCodeIsRead) {
  for (const fulmen_dtype dtype : {FULMEN_FLOAT8_E4M3, FULMEN_FLOAT8_E5M2, FULMEN_HIFLOAT8}) {
    Attention attention({.dtype = dtype, .v_dim = 256, .out_dtype = FULMEN_FLOAT32});
    for (int code = 0; code < 256; ++code) static_cast<uint8_t*>(attention.v.data())[code] = code;
    attention.forward();
    const Values out = attention.out.values();
    for (int code = 0; code < 256; ++code) {
      const double want = decode(dtype, code);
      ASSERT_TRUE(out[code] == want || (std::isnan(out[code]) && std::isnan(want)))
          << "code " << code << " gave " << out[code] << ", not " << want;
    }
  }
}

}  // namespace
}  // namespace fulmen::conformance
