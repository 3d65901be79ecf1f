// What the conformance suite cannot see of the portable kernels: the tiles that they skip, and
// their results under different orders of the blocks.
#include "conformance/gpu.hpp"
#include "conformance/reference.hpp"
#include "gpu/support.hpp"
#include "tests/probe.hpp"

namespace fulmen::gpu_test {
namespace {

using conformance::Attention;
using conformance::Index;

class Portable : public EmulatorOnly {
 protected:
  // In fp32, so that dq shows the order of its sum.
  static Attention masked(bool deterministic) {
    return Attention({.queries = 200,
                      .keys = 640,
                      .heads = 2,
                      .deterministic = deterministic,
                      .mask = {FULMEN_BOOL}});
  }

  static Attention run(Attention attention, const char* seed) {
    const test::ScopedVariable variable("FULMEN_EMULATOR_SEED", seed);
    run_on_gpu(attention, FULMEN_FORWARD);
    run_on_gpu(attention, FULMEN_BACKWARD);
    return attention;
  }
};

// Each head has its own holes, so the tile that adds to dq before another varies.
TEST_F(Portable, OnlyDeterministicGradientsRepeatWhenBlocksRunInAnotherOrder) {
  const auto with_holes = [](bool deterministic) {
    Attention attention = masked(deterministic);
    attention.mask.fill([](Index i) { return (i[1] + i[2] / 64 + i[3] / 128) % 3 != 0; });
    return attention;
  };
  const Attention ordered = run(with_holes(true), "0");
  const Attention unordered = run(with_holes(false), "0");

  EXPECT_EQ(compare_with_reference(ordered, conformance::Device::kGpu), "");
  bool has_varied = false;
  for (const char* seed : {"1", "2", "3"}) {
    const Attention again = run(with_holes(true), seed);
    EXPECT_TRUE(again.dq == ordered.dq && again.dk == ordered.dk && again.dv == ordered.dv) << seed;
    has_varied = has_varied || run(with_holes(false), seed).dq != unordered.dq;
  }
  EXPECT_TRUE(has_varied);
}

// A tile that was computed and then masked would multiply these NaNs by zero.
TEST_F(Portable, EmptyTilesBetweenOthersAreNeverComputed) {
  const auto is_hole = [](int64_t token) { return token / 128 == 2; };
  Attention clean = masked(true);
  clean.mask.fill([&](Index i) { return !is_hole(i[3]) && i[2] / 64 != 1; });
  Attention spoilt = clean;
  const auto spoil = [](conformance::Array& array, const auto& is_spoilt) {
    const conformance::Values values = array.values();
    const Index n = array.shape();
    array.fill([&](Index i) {
      return is_spoilt(i[1]) ? conformance::kNaN : values[(i[1] * n[2] + i[2]) * n[3] + i[3]];
    });
  };
  spoil(spoilt.v, is_hole);
  spoil(spoilt.dout, [](int64_t token) { return token / 64 == 1; });

  clean = run(clean, "0");
  spoilt = run(spoilt, "0");

  EXPECT_EQ(compare_with_reference(clean, conformance::Device::kGpu), "");
  EXPECT_TRUE(spoilt.out == clean.out);
  EXPECT_TRUE(spoilt.dq == clean.dq && spoilt.dk == clean.dk && spoilt.dv == clean.dv);
}

}  // namespace
}  // namespace fulmen::gpu_test
