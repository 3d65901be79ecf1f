// The wrappers of kernels/ptx/ for lanes, arithmetic and synchronisation, against values that
// follow from the PTX manual. The same tests run on the emulator and on an H100, which is what ties
// the one to the other.
#include <algorithm>
#include <cmath>

#include "common/eight_bit.h"
#include "tests/probe.hpp"

namespace fulmen::gpu_test {
namespace {

using testing::Each;
using testing::ElementsAre;

TEST(Wrappers, LanesExchangeValues) {
  const Words got = Probe{R"(
    data[t] = uniform(7 * t + 1);
    data[64 + t] = exchange(t, 5);
    floats[128 + t] = exchange(0.5F * t, 16);
    data[192 + t] = ballot(t % 3 == 0);
    data[256 + t] = any(t == 40) + 10 * warp() + 100 * lane();
    data[320 + t] = warp_min(20 - t);
    data[384 + t] = warp_max(20 - t);
    data[448 + t] = from_lane(t, 7 * t % 32);)",
                          64}
                        .run(Words(512));

  EXPECT_EQ(slice(got, 0, 64), tabulate(64, [](int t) { return t < 32 ? 1 : 225; }));
  EXPECT_EQ(slice(got, 64, 64), tabulate(64, [](int t) { return t ^ 5; }));
  EXPECT_EQ(slice(got, 128, 64), tabulate(64, [](int t) { return bits_of(0.5F * float(t ^ 16)); }));
  EXPECT_EQ(slice(got, 192, 64),
            tabulate(64, [](int t) { return t < 32 ? 0x49249249 : 0x92492492; }));
  EXPECT_EQ(slice(got, 256, 64), tabulate(64, [](int t) { return t / 32 * 11 + t % 32 * 100; }));
  EXPECT_EQ(slice(got, 320, 64), tabulate(64, [](int t) { return t < 32 ? -11 : -43; }));
  EXPECT_EQ(slice(got, 384, 64), tabulate(64, [](int t) { return t < 32 ? 20 : -12; }));
  EXPECT_EQ(slice(got, 448, 64), tabulate(64, [](int t) { return t / 32 * 32 + 7 * t % 32; }));
}

TEST(Wrappers, TheSameSingleLaneIsElectedEachTime) {
  const Words got = Probe{"data[t] = elect(); sync_warp(); data[t] += elect();"}.run(Words(32));

  EXPECT_EQ(std::ranges::count(got, 2), 1);
  EXPECT_EQ(std::ranges::count(got, 0), 31);
}

TEST(Wrappers, ApproximationsFlushAndKeepTheirLimits) {
  const std::vector<float> x{0, -INFINITY, -130, 0.3F, 1e-40F, 10, INFINITY, 3, 1 + 0x1p-12F};
  const Words got = Probe{R"(
    if (t < 4) floats[t] = ptx::exp2(floats[t]);
    if (t == 4 || t == 5) floats[t] = ptx::log2(floats[t]);
    if (t == 6 || t == 7) floats[t] = reciprocal(floats[t]);
    if (t == 8) floats[t] = rounded_product(floats[t], floats[t]) - 1.0F;
    if (t == 9) floats[t] = infinity();
    if (t == 10 || t == 11) floats[t] = square_root(t == 10 ? 0.0F : floats[t] + 132.0F);)"}
                        .run(tabulate(12, [&](int i) { return bits_of(x[i % 9]); }));

  std::vector<float> values(got.size());
  std::ranges::transform(got, values.begin(), std::bit_cast<float, uint32_t>);
  using testing::FloatEq;
  // A fused product would keep a further 2^-24.
  EXPECT_THAT(values, ElementsAre(1, 0, 0, FloatEq(1.2311444F), -INFINITY, FloatEq(3.3219281F), 0,
                                  FloatEq(1 / 3.0F), 0x1p-11F, INFINITY, 0, FloatEq(1.4142135F)));
}

TEST(Wrappers, SinesAndCosinesKeepTheirBoundRoundTheCircle) {
  const auto angle = [](int i) { return static_cast<float>(i - i % 2 - 15) * 0.20943F; };
  const Words got =
      Probe{"floats[t] = t % 2 == 0 ? ptx::sin(floats[t]) : ptx::cos(floats[t]);"}.run(
          tabulate(32, [&](int i) { return bits_of(angle(i)); }));

  for (int i = 0; i < 32; ++i) {
    const double x = angle(i);
    EXPECT_NEAR(std::bit_cast<float>(got[i]), i % 2 == 0 ? std::sin(x) : std::cos(x), 0x1p-20);
  }
}

TEST(Wrappers, EightBitPackingRoundsToEvenAndSaturates) {
  const std::vector<float> x{1.0625F, 1.1875F, 1000, -0.5F, 0x1p-9F, 0x1p-10F, NAN, 15.5F};
  const Words got = Probe{R"(
    const float* x = floats + 4 * t;
    if (t < 2) data[8 + t] = pack_e4m3(x[0], x[1], x[2], x[3]);)"}
                        .run(tabulate(10, [&](int i) { return bits_of(x[i % 8]); }));

  EXPECT_THAT(slice(got, 8, 2), ElementsAre(0xb07e3a38, 0x587f0001));
}

TEST(Wrappers, BytesAreSelectedAndEveryE4m3CodeIsWidened) {
  const Words got = Probe{R"(
    const float2 pair = unpack<Element::kFloat16>(widen_e4m3(0xabcd0000 | (255 - t) << 8 | t));
    floats[t] = pair.x, floats[256 + t] = pair.y;
    data[512] = select_bytes(0xddccbbaa, 0x0341);)",
                          256}
                        .run(Words(513));

  for (uint32_t i = 0; i < 512; ++i) {
    const uint32_t expected = bf16_bits_of(EightBit::kE4m3, i < 256 ? i : 511 - i) << 16;
    EXPECT_THAT(std::bit_cast<float>(got[i]),
                testing::NanSensitiveFloatEq(std::bit_cast<float>(expected)));
  }
  EXPECT_EQ(got[512], 0xaadd00bb);
}

TEST(Wrappers, ThePositivePartOfAPairKeepsNaN) {
  const Words got = Probe{R"(
    if (t < 2) data[t] = positive_part<Element::kBfloat16>(data[t]);
    if (t == 2 || t == 3) data[t] = positive_part<Element::kFloat16>(data[t]);)"}
                        .run({0xbf803fc0, 0x7fff8000, 0x3e00bc00, 0x80007fff});

  EXPECT_THAT(got, ElementsAre(0x00003fc0, 0x7fff0000, 0x3e000000, 0x00007fff));
}

TEST(Wrappers, PackingRoundsToEvenAndPutsTheFirstValueLow) {
  const std::vector<float> x{1 + 0x1p-8F, 1 + 0x3p-8F, 1 + 0x1p-11F, 1 + 0x3p-11F,
                             -65520,      0x1p-24F,    NAN,          -0.0F};
  const Words got = Probe{R"(
    if (t >= 4) return;
    const uint32_t bf16 = pack<Element::kBfloat16>(floats[2 * t], floats[2 * t + 1]);
    const uint32_t fp16 = pack<Element::kFloat16>(floats[2 * t], floats[2 * t + 1]);
    data[8 + t] = bf16;
    data[12 + t] = fp16;
    if (t == 0) *reinterpret_cast<float2*>(data + 16) = unpack<Element::kBfloat16>(bf16);
    if (t == 2) *reinterpret_cast<float2*>(data + 18) = unpack<Element::kFloat16>(fp16);)"}
                        .run(tabulate(20, [&](int i) { return bits_of(x[i % 8]); }));

  EXPECT_THAT(slice(got, 8, 4), ElementsAre(0x3f823f80, 0x3f803f80, 0x3380c780, 0x80007fff));
  EXPECT_THAT(slice(got, 12, 4), ElementsAre(0x3c0c3c04, 0x3c023c00, 0x0001fc00, 0x80007fff));
  EXPECT_THAT(slice(got, 16, 4),
              ElementsAre(bits_of(1), bits_of(1 + 0x1p-6F), bits_of(-INFINITY), bits_of(0x1p-24F)));
}

// Warp 0 writes and goes on, warp 1 waits for it, and warp 2 takes no part.
TEST(Wrappers, NamedBarriersJoinOnlyTheirThreads) {
  const Words got = Probe{R"(
    if (warp() == 0) words[t] = 100 + t, arrive_named<64>(3);
    if (warp() == 1) sync_named<64>(3), data[t - 32] = words[63 - t];
    data[32 + t] = any_in_block(t == 70);
    data[32 + t] += 2 * any_in_block(false);)",
                          96}
                        .run(Words(128));

  EXPECT_EQ(slice(got, 0, 32), tabulate(32, [](int t) { return 131 - t; }));
  EXPECT_THAT(slice(got, 32, 96), Each(1));
}

TEST(Wrappers, MemoryBarriersAlternateTheirParity) {
  const Words got = Probe{R"(
    const bool writes = warp() == 0;
    for (int round = 0; round < 5; ++round) {
      wait(barriers[writes], round % 2 ^ writes);
      if (writes) words[t] = 32 * round + t;
      if (!writes) data[32 * round + t - 32] = words[t - 32];
      sync_warp();
      arrive(barriers[!writes], lane() == 0);
    })",
                          64}
                        .run(Words(160));

  EXPECT_EQ(got, tabulate(160, [](int i) { return i; }));
}

TEST(Wrappers, TestingABarrierDoesNotWait) {
  const Words got = Probe{R"(
    if (t != 0) return;
    data[0] = test(barriers[0], 0), data[1] = test(barriers[0], 1);
    arrive(barriers[0]);
    data[2] = test(barriers[0], 0), data[3] = test(barriers[0], 1);)"}
                        .run(Words(4));

  EXPECT_THAT(got, ElementsAre(0, 1, 1, 0));
}

TEST(Wrappers, WarpgroupsTradeRegisters) {
  const Words got = Probe{R"(
    if (warp() < 4) {
      shrink_registers<40>();
      data[t] = 40;
    } else {
      grow_registers<232>();
      data[t] = 232;
    })",
                          384}
                        .run(Words(384));

  EXPECT_EQ(got, tabulate(384, [](int t) { return t < 128 ? 40 : 232; }));
}

// 96 threads draw from a counter that wraps after 39.
TEST(Wrappers, AtomicsCountEveryThreadOfEveryBlock) {
  const Words got = Probe{.body = R"(
    wait_for_earlier_kernels();
    let_next_kernel_start();
    add_atomically(floats + 8 + count_and_wrap(data, 39), 1.0F);
    set_bits(reinterpret_cast<int32_t*>(data + 1), 1 << (blockIdx.x + gridDim.x));
    add_atomically(reinterpret_cast<float4*>(data + 4), {1.0F, 2.0F, 3.0F, 4.0F});)",
                          .blocks = 3,
                          .start = gpu::Start::kEarly}
                        .run(Words(48));

  EXPECT_THAT(slice(got, 0, 8), ElementsAre(16, 0b111000, 0, 0, bits_of(96), bits_of(192),
                                            bits_of(288), bits_of(384)));
  EXPECT_EQ(slice(got, 8, 40), tabulate(40, [](int i) { return bits_of(i < 16 ? 3 : 2); }));
}

TEST(Wrappers, TheHighWordOfAProductIsExact) {
  const auto factor = [](int i) { return i < 2 ? 0U - i : 0x9e3779b9U * i; };
  const Words got =
      Probe{"data[t] = high_word_by_fp64(0xD2511F53, data[t]);", 256}.run(tabulate(256, factor));

  EXPECT_EQ(got, tabulate(256, [&](int i) {
              return static_cast<uint32_t>(uint64_t{0xD2511F53} * factor(i) >> 32);
            }));
}

TEST(Wrappers, TopBitsAreSpreadOverHalves) {
  const Words got =
      Probe{"if (t < 4) data[t] = spread_top_bits(0x807fff00, 0x80ff7f00, t);"}.run(Words(4));

  EXPECT_THAT(got, ElementsAre(0, 0xffff, 0xffff0000, 0xffffffff));
}

TEST(Wrappers, AStoreHappensOnlyWhereItsConditionHolds) {
  const Words got = Probe{"store_if(t == 1, t < 3 ? floats + t : nullptr, 2.0F);"}.run(Words(3));

  EXPECT_THAT(got, ElementsAre(0, bits_of(2), 0));
}

TEST(Wrappers, TheLastBlockToArriveSeesTheWritesOfAll) {
  const Words got = Probe{.body = R"(
    data[2 + 32 * blockIdx.x + t] = t;
    __syncthreads();
    if (t == 0 && arrive_last(data, 9)) {
      for (int i = 0; i < 9 * 32; ++i) data[1] += data[2 + i];
    })",
                          .blocks = 9}
                        .run(Words(2 + 9 * 32));

  EXPECT_THAT(slice(got, 0, 2), ElementsAre(0, 9 * 31 * 16));
}

// Each block appends a digit.
TEST(Wrappers, AReleasedCountOrdersThePlainWritesOfBlocks) {
  const Words got = Probe{.body = R"(
    int32_t& count = reinterpret_cast<int32_t&>(data[32]);
    acquire_count(count, blockIdx.x);
    data[t] = 10 * data[t] + blockIdx.x + 1;
    __syncthreads();
    if (t == 0) release_count(count, blockIdx.x + 1);)",
                          .blocks = 3}
                        .run(Words(33));

  EXPECT_THAT(slice(got, 0, 32), Each(123));
}

}  // namespace
}  // namespace fulmen::gpu_test
