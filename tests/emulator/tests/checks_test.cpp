// Kernels with one mistake each, and what the emulator makes of them.
#include <set>

#include "gpu/support.hpp"
#include "tests/probe.hpp"

namespace fulmen::gpu_test {
namespace {

using testing::AllOf;
using testing::Each;
using testing::HasSubstr;

using Checks = EmulatorOnly;

std::string report_of(const Probe& probe) {
  try {
    probe.run(Words(128));
  } catch (const Failure& failure) {
    return failure.what();
  }
  return "no fault";
}

constexpr const char* kStartProduct = R"(
    for (int i = t; i < 2048; i += 128) words[i] = 0;
    publish_to_async_proxy();
    __syncthreads();
    float d[32];
    fence_mma();
    mma_shared<Element::kFloat16, false, false>(d, descriptor(address / 16), descriptor(address / 16));
    commit_mma();)";

TEST_F(Checks, MemoryStartsPoisoned) {
  EXPECT_THAT(Probe{"__shared__ uint32_t own[32]; data[t] = words[t] & own[t];"}.run(Words(32)),
              Each(kPoison));
}

TEST_F(Checks, EachBlockHasItsOwnSharedVariables) {
  const Probe probe{.body = R"(
    __shared__ uint32_t own[32];
    own[t] = blockIdx.x;
    __syncthreads();
    data[blockIdx.x] = own[31 - t];)",
                    .blocks = 20};

  EXPECT_EQ(probe.run(Words(20)), tabulate(20, [](int block) { return block; }));
}

TEST_F(Checks, ALoadThatWasNotWaitedForGivesPoison) {
  const Probe probe{R"(
    words[t] = words[32 + 4 * t] = 0;
    sync_warp();
    if (elect()) arrive_expecting(barriers[0], 128), load_bytes(words, data, 128, barriers[0]);
    start_copy(address + 128 + 16 * t, data, true);
    commit_copies();
    wait_for_copies<1>();
    for (int i = 0; i < 1000; ++i) sync_warp();
    const uint32_t early = words[t] & words[32 + 4 * t];
    wait(barriers[0], 0);
    data[t] = early;)"};

  EXPECT_THAT(probe.run(Words(32)), Each(kPoison));
}

TEST_F(Checks, AProductThatWasNotWaitedForGivesNaN) {
  const Probe probe{concat(kStartProduct, R"(
    wait_for_mma<1>();
    data[t] = d[3] != d[3];
    wait_for_mma<0>();
    data[t] += 2 * (d[3] == 0);)"),
                    128};

  EXPECT_THAT(probe.run(Words(128)), Each(3));
}

TEST_F(Checks, TheSeedDecidesTheOrder) {
  const Probe probe{
      .body = "if (lane() == 0) data[1 + count_and_wrap(data, 99)] = 4 * blockIdx.x + t / 32;",
      .threads = 128,
      .blocks = 3};
  std::set<Words> orders;
  for (const char* seed : {"1", "2", "3", "1", "2", "3"}) {
    const test::ScopedVariable variable("FULMEN_EMULATOR_SEED", seed);
    orders.insert(probe.run(Words(13)));
  }
  EXPECT_EQ(orders.size(), 3);
}

TEST_F(Checks, ADeadlockSaysWhoWaitsOnWhat) {
  const std::string report = report_of({R"(if (t == 0) arrive_expecting(barriers[1], 48);
    if (t < 64) wait(barriers[1], 0);
    if (t / 32 == 2) sync_named<64>(5);
    if (t >= 100) sync_warp();)",
                                        128});

  EXPECT_THAT(report,
              AllOf(HasSubstr("threads 0-63: waiting on the mbarrier at offset 40968, whose "
                              "phase 0 lacks 0 of 1 arrivals and 48 bytes, at body:2\n"),
                    HasSubstr("threads 64-95: waiting on named barrier 5, which has 32 of "
                              "64 threads, at body:3\n"),
                    HasSubstr("threads 96-99: ended\n"),
                    HasSubstr("threads 100-127: waiting in sync_warp for lanes 0xf")));
}

TEST_F(Checks, AskingForMoreRegistersThanWereGivenUpIsADeadlock) {
  EXPECT_THAT(report_of({"warp() < 4 ? shrink_registers<48>() : grow_registers<232>();", 384}),
              HasSubstr("waiting for 64 more registers"));
}

TEST_F(Checks, StrayAccessesAreReported) {
  EXPECT_THAT(report_of({"data[97 + t] = 0;"}),
              HasSubstr("thread 31: stray access: a store of 4 bytes at offset 512 of a global "
                        "allocation of 512, at body:1"));
  EXPECT_THAT(report_of({"words[t] = data[t - 1];"}), HasSubstr("a load of 4 bytes at offset -4"));
  EXPECT_THAT(report_of({"data[t] = words[10213 + t];"}),
              HasSubstr("a load of 4 bytes at offset 40976 of shared memory"));
  EXPECT_THAT(report_of({"start_copy(address + 16 * t, data + 4 * t + 4, true);"}),
              HasSubstr("stray access: a cp.async"));
  EXPECT_THAT(report_of({"uint32_t x[4]; load_matrices<false>(x, address - 16);"}),
              HasSubstr("stray access: ldmatrix"));
  EXPECT_THAT(report_of({.body = "load_box(words, map, Coordinates<4>{}, barriers[0]);",
                         .map = {{nullptr, 4, {64, 5, 1, 1}, {128, 0, 0}, {64, 8, 1, 1}}}}),
              HasSubstr("stray access: a TMA load of 16 bytes at offset 512"));
  EXPECT_THAT(report_of({"*reinterpret_cast<uint4*>(data + 2) = {};"}), HasSubstr("misaligned"));
}

TEST_F(Checks, RacesWithTheAsyncProxyAreReported) {
  EXPECT_THAT(report_of({"words[t] = 0; if (elect()) add_floats(data, words, 128);"}),
              HasSubstr("with no publish_to_async_proxy() since"));
  EXPECT_THAT(report_of({R"(
    if (t == 0) start_copy(address, data, true), arrive_after_copies(barriers[0]);
    wait(barriers[0], 0);
    if (elect()) add_floats(data, words, 16);)"}),
              HasSubstr("a cp.async has landed with no publish_to_async_proxy() since"));
  EXPECT_THAT(report_of({"if (elect()) add_floats(data, words, 128), words[5] = 0;"}),
              HasSubstr("race: a store overwrites offset 16"));
  EXPECT_THAT(report_of({concat(kStartProduct, "words[t] = 0;"), 128}),
              HasSubstr("race: a store overwrites"));
  EXPECT_THAT(report_of({"if (elect()) add_floats(data, words, 128), commit_stores();"}),
              HasSubstr("ends before its TMA stores have been waited for"));
  EXPECT_THAT(report_of({"if (elect()) load_bytes(words, data, 128, barriers[0]);"}),
              HasSubstr("ends with a TMA load under way"));
}

TEST_F(Checks, ABlockMustBeRunningWhileItsTwinReachesIntoIt) {
  const auto in_cluster = [](const char* body) {
    return report_of({.body = body, .blocks = 2, .cluster_blocks = 2});
  };
  EXPECT_THAT(in_cluster("arrive_in_block(barriers[0], 1, t + blockIdx.x == 0);"),
              HasSubstr("before any sync_cluster()"));
  EXPECT_THAT(in_cluster(R"(
    sync_cluster();
    if (blockIdx.x == 1) return;
    for (int i = 0; i < 10000; ++i) sync_warp();
    arrive_in_block(barriers[0], 1, t == 0);)"),
              HasSubstr("the cluster's block of rank 1 has ended"));
  EXPECT_THAT(in_cluster(R"(
    sync_cluster();
    if (t + blockIdx.x == 0) copy_to_block(words, words, 16, barriers[0], 1), words[0] = 0;
    sync_cluster();)"),
              HasSubstr("race: a store overwrites offset 0"));
}

TEST_F(Checks, OtherMisuseIsReported) {
  EXPECT_THAT(report_of({"t < 16 ? sync_warp() : void(elect());"}), HasSubstr("divergence"));
  EXPECT_THAT(report_of({"data[t] /= t;"}), HasSubstr("division by zero"));
  EXPECT_THAT(report_of({.body = "data[t] = 0;", .start = gpu::Start::kEarly}),
              HasSubstr("before wait_for_earlier_kernels()"));
  EXPECT_THAT(report_of({"no_such_wrapper();"}), HasSubstr("was not declared"));
}

}  // namespace
}  // namespace fulmen::gpu_test
