// The paths of the optional results that the conformance suite's small problems seldom take. They
// run on the emulator or on a GPU.
#include <gmock/gmock.h>

#include "conformance/gpu.hpp"
#include "conformance/reference.hpp"
#include "gpu/support.hpp"

namespace fulmen::conformance {
namespace {

constexpr Axes kOverBatch{false, true, true, true};
constexpr Axes kNoAxes{};

Case with_bias(int batch, int queries, int keys, Axes axes) {
  return {.dtype = FULMEN_BFLOAT16,
          .batch = batch,
          .queries = queries,
          .keys = keys,
          .qk_dim = 8,
          .v_dim = 8,
          .bias = {.dtype = FULMEN_BFLOAT16,
                   .axes = axes,
                   .scale = -0.5F,
                   .aligned = true,
                   .gradient = FULMEN_FLOAT32}};
}

Case with_table(int queries, int keys, int length, int center) {
  return {.dtype = FULMEN_BFLOAT16,
          .queries = queries,
          .keys = keys,
          .qk_dim = 8,
          .v_dim = 8,
          .relative_bias = {.dtype = FULMEN_FLOAT32,
                            .axes = kNoAxes,
                            .length = length,
                            .center = center,
                            .gradient = FULMEN_FLOAT32}};
}

// The forward pass runs on the CPU, and the backward pass on the family that needs the fewest
// programs.
class OptionalResults : public testing::Test {
 protected:
  static std::vector<Values> check(const Case& c) {
    Attention attention(c);
    poison_unused_rows(attention);
    attention.forward();
    run_on_gpu(attention, FULMEN_BACKWARD);
    EXPECT_EQ(compare_with_reference(attention, Device::kGpu), "") << c;
    return {attention.dbias.values(), attention.drelative_bias.values(), attention.dsinks.values()};
  }

  // The seed sets the order in which the emulator runs blocks and warps.
  static void check_and_repeat(const Case& c) {
    const std::vector<Values> first = check(c);
    const test::ScopedVariable seed("FULMEN_EMULATOR_SEED", "7");
    EXPECT_EQ(check(c), first);
  }

  test::ScopedVariable family_{"FULMEN_GPU_KERNELS", "portable"};
};

TEST_F(OptionalResults, ABlockThatHoldsTheBiasSumsOverTheBatch) {
  Case c = with_bias(3, 140, 264, kOverBatch);
  c.right = kCausal;
  c.qk_dim = 72;
  check_and_repeat(c);
}

TEST_F(OptionalResults, ABlockThatHoldsTheBiasTakesLargeScores) {
  Case c = with_bias(2, 70, 72, kOverBatch);
  c.scale = 1;
  c.score_shift = 1 << 16;
  check(c);
}

// The emulator's few SMs make 18 parts, each of which has more steps than a list holds.
TEST_F(OptionalResults, ABlockSumsMoreTilesThanItListsAtOnce) {
  Case c = with_bias(1, 2, 2, kNoAxes);
  c.heads = 1300;
  c.bias.axes[3] = true;
  check(c);
}

// Entries 512 to 1535 belong to blocks that own neither end, and both ends are reached.
TEST_F(OptionalResults, ATableOfSeveralRunsIsSummedAlongDiagonals) {
  Case c = with_table(200, 1900, 1600, -40);
  c.q_offsets = {0, 70, 200};
  c.k_offsets = {0, 1750, 1900};
  c.position_offsets = {-33, 900};
  c.poison = Poison::kOutsideSequences;
  check_and_repeat(c);
}

TEST_F(OptionalResults, SinksHaveAGradientAndBiasesZerosWhereThereAreNoKeys) {
  Case c = with_table(2100, 0, 3, 1);
  c.batch = 2;
  c.v_dim = 3;
  c.has_sinks = c.has_dsinks = c.has_dlse = true;
  check_and_repeat(c);
}

TEST_F(OptionalResults, ASequenceThatOutgrowsTheBiasIsReportedAndStaysInside) {
  Case c = with_bias(1, 160, 160, kAllAxes);
  c.q_offsets = c.k_offsets = {0, 80, 160};
  for (const auto& [offsets, report] : {std::pair{&Attention::q_offsets, "status word is 1"},
                                        {&Attention::k_offsets, "status word is 2"}}) {
    Attention attention(c);
    attention.forward();
    (attention.*offsets).assign({0, 1, 160});
    EXPECT_THAT([&] { run_on_gpu(attention, FULMEN_BACKWARD); },
                testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr(report)));
  }
}

}  // namespace
}  // namespace fulmen::conformance
