// What is particular to products in bf16.
#include <algorithm>
#include <csignal>

#include "cpu/support.hpp"
#include "fulmen/fulmen.hpp"

namespace fulmen::conformance {
namespace {

const Case kSmall{.dtype = FULMEN_BFLOAT16, .queries = 40, .keys = 40};

bool has_amx() { return std::ranges::count(instruction_sets(), "amx") > 0; }

std::string kernel_of(const Case& c) {
  return Plan(Attention(c).problem(FULMEN_FORWARD)).describe().kernel;
}

// So many sequences make the tiles their largest. The shortest ones multiply in fp32.
TEST_P(EveryIsa, ALongSequenceAmongShortOnes) {
  Case c{.dtype = FULMEN_BFLOAT16, .qk_dim = 34, .v_dim = 8, .right = kCausal, .q_offsets = {0}};
  for (int n = 0; n < 64; ++n) c.q_offsets.push_back(c.q_offsets[n] + (n == 9 ? 563 : 1 + n % 17));
  c.k_offsets = c.q_offsets;
  c.queries = c.keys = c.q_offsets.back();
  for (const float softcap : {0.0F, 3.0F}) {
    c.softcap = softcap;
    c.left = {FULMEN_BOTTOM_RIGHT, softcap == 0 ? 530 : 300};
    Attention attention(c);
    if (GetParam() == "amx" || GetParam() == "avx512bf16") {
      ASSERT_EQ(Plan(attention.problem(FULMEN_FORWARD)).describe().query_tile, 512);
    }
    attention.run_both();
    EXPECT_TRUE(matches_reference(attention));
  }
}

// Two keys share a word, and a run of them a product, but only some rows see the infinite one.
TEST_P(EveryIsa, AnInfiniteValueReachesOnlyTheRowsThatSeeIt) {
  for (const float softcap : {0.0F, 3.0F}) {
    for (const int key : {0, 21, 32, 39}) {
      Case c = kSmall;
      c.left = {FULMEN_BOTTOM_RIGHT, 4};
      c.right = kCausal;
      c.softcap = softcap;
      Attention attention(c);
      attention.make_ramp();
      attention.v.fill([&](Index i) { return i[1] == key && i[3] == 0 ? -kInfinity : 1.0; });
      attention.forward();
      Values want(c.queries, 1);
      std::fill(want.begin() + key, want.begin() + std::min(key + 5, c.queries), -kInfinity);
      EXPECT_EQ(attention.first_channel(), want) << "key " << key;
    }
  }
}

// Half of the values are 256 and half 258. bf16 lacks their mean, and any other would leave dq > 0.
TEST_P(EveryIsa, TheGradientUsesEveryDigitOfAnOutputInFp32) {
  Case c = kSmall;
  c.keys = 32;
  c.out_dtype = FULMEN_FLOAT32;
  Attention attention(c);
  attention.q.fill([](Index) { return 0.0; });
  attention.k.fill([](Index) { return 1.0; });
  attention.v.fill([](Index i) { return i[1] % 2 == 0 ? 256.0 : 258.0; });
  attention.dout.fill([](Index) { return 1.0; });
  attention.run_both();
  EXPECT_EQ(attention.first_channel(), Values(c.queries, 257));
  EXPECT_EQ(attention.dq.values(), Values(attention.dq.values().size(), 0));
}

TEST(CpuAmx, IsTheDefaultAndLeavesTheTilesFree) {
  if (!has_amx()) GTEST_SKIP() << "this processor has no AMX";
  EXPECT_EQ(kernel_of(kSmall), "amx forward, 1 thread");
  Attention(kSmall).run_both();
  std::array<char, 64> shapes;
  shapes.fill(1);
#ifdef __x86_64__
  asm volatile("sttilecfg %0" : "=m"(shapes));
#endif
  EXPECT_EQ(shapes, decltype(shapes){});
}

// Exits with a message that says what the default and the named set did.
[[noreturn]] void plan_with_a_small_signal_stack() {
  Attention({.queries = 40, .keys = 40}).run_both();
  std::array<char, 8192> memory;
  const stack_t stack{.ss_sp = memory.data(), .ss_size = memory.size()};
  if (sigaltstack(&stack, nullptr) != 0) _exit(1);
  Attention attention(kSmall);
  attention.run_both();
  std::cerr << kernel_of(kSmall) << "; ";
  setenv("FULMEN_CPU_ISA", "amx", 1);
  try {
    kernel_of(kSmall);
  } catch (const std::exception& error) {
    std::cerr << error.what();
  }
  _exit(matches_reference(attention) ? 0 : 2);
}

TEST(CpuAmx, ASmallSignalStackKeepsItOff) {
  if (!has_amx()) GTEST_SKIP() << "this processor has no AMX";
  // This style starts a new process, which has not asked for AMX.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(plan_with_a_small_signal_stack(), testing::ExitedWithCode(0),
              "avx512 forward.*; .*a signal stack is too small");
}

}  // namespace
}  // namespace fulmen::conformance
