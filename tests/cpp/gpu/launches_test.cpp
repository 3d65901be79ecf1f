// Where and when the Hopper back end launches, seen through the public interface and the stand-in
// driver. The kernels are really compiled, but never run.
#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <random>
#include <thread>

#include "api/support.hpp"
#include "gpu/support.hpp"
#include "stand_in/driver.hpp"

namespace fulmen::test {
namespace {

namespace cu = gpu::cu;
using stand_in::Launch;
using testing::AllOf;
using testing::Each;
using testing::Field;
using testing::IsEmpty;
using testing::Not;

constexpr Shape kShape{
    .queries = 128, .keys = 128, .dim = 64, .v_dim = 64, .dtype = FULMEN_BFLOAT16};

Problem on_gpu(int32_t ordinal, Problem problem) {
  problem.device = FULMEN_CUDA;
  problem.device_index = ordinal;
  return problem;
}

// The addresses are of no host memory, so a run that followed one would crash.
Arguments arguments_for(const Problem& problem, const Plan& plan, stand_in::Stream* stream) {
  uintptr_t address = 0;
  const auto place = [&](auto*& pointer, const fulmen_layout& layout) {
    address += uintptr_t{1} << 36;
    if (layout.dtype == FULMEN_ABSENT) return;
    pointer = reinterpret_cast<std::remove_reference_t<decltype(pointer)>>(
        address + (layout.unaligned != 0 ? 2 : 0));
  };
  Arguments a;
  place(a.q, problem.q);
  place(a.k, problem.k);
  place(a.v, problem.v);
  place(a.out, problem.out);
  place(a.lse, problem.lse);
  place(a.dout, problem.dout);
  place(a.dq, problem.dq);
  place(a.dk, problem.dk);
  place(a.dv, problem.dv);
  place(a.q_offsets, problem.q_offsets);
  place(a.k_offsets, problem.k_offsets);
  place(a.q_tail, problem.q_tail);
  place(a.k_tail, problem.k_tail);
  place(a.cache_lengths, problem.cache_lengths);
  place(a.page_table, problem.page_table);
  place(a.new_k, problem.new_k);
  place(a.new_v, problem.new_v);
  a.workspace = reinterpret_cast<void*>(2 * address + 1);
  a.workspace_bytes = plan.workspace_bytes();
  a.stream = stream;
  return a;
}

// Between them they use every kind of kernel: attention, repacking and clearing.
std::vector<Problem> sample_problems() {
  Problem repacked = backward_problem(kShape);
  repacked.q.unaligned = repacked.dk.unaligned = 1;
  Shape one_row = kShape;
  one_row.batch = 1;
  Problem packed = forward_problem(one_row);
  packed.q_offsets = packed.k_offsets = compact(FULMEN_INT32, {3});
  return {forward_problem(kShape), backward_problem(kShape), repacked, packed};
}

// Two sequences over a pool of pages.
Problem cached(int64_t pages, int64_t page_size, Shape shape = kShape) {
  Problem problem = on_gpu(0, forward_problem(shape));
  problem.k = compact(shape.dtype, {pages, page_size, shape.kv_heads, shape.dim});
  problem.v = compact(shape.dtype, {pages, page_size, shape.kv_heads, shape.v_dim});
  problem.cache_lengths = compact(FULMEN_INT32, {shape.batch});
  problem.page_table = compact(FULMEN_INT32, {shape.batch, pages});
  return problem;
}

auto AreAllOn(int device, const stand_in::Stream* stream) {
  return AllOf(Not(IsEmpty()),
               Each(AllOf(Field(&Launch::device, device), Field(&Launch::stream, stream))));
}

class Launches : public testing::Test {
 protected:
  Launches() {
    setenv("FULMEN_CACHE_DIR", KERNEL_CACHE_FOLDER, 1);
    driver_.launches.clear();
  }

  std::vector<Launch> run(const Problem& problem, stand_in::Stream* stream) {
    const Plan plan(problem);
    plan.run(arguments_for(problem, plan, stream));
    return std::exchange(driver_.launches, {});
  }

  std::array<int, 3> slow_calls() const {
    return {driver_.modules_loaded, driver_.allocations, driver_.synchronisations};
  }

  stand_in::State& driver_ = *stand_in_state();
};

TEST_F(Launches, GoToTheTensorsDeviceAndTheCallersStreamWhileAnotherDeviceIsCurrent) {
  cu::Handle context = nullptr;
  cu::cuDevicePrimaryCtxRetain(&context, 0);
  cu::cuCtxPushCurrent_v2(context);
  stand_in::Stream stream{.id = 1, .device = 1};
  for (const Problem& problem : sample_problems()) {
    EXPECT_THAT(run(on_gpu(1, problem), &stream), AreAllOn(1, &stream));
    EXPECT_EQ(stand_in_current_device(), 0);
    EXPECT_THAT(run(on_gpu(0, problem), nullptr), AreAllOn(0, nullptr));
  }
  cu::cuCtxPopCurrent_v2(&context);
  EXPECT_EQ(stand_in_current_device(), stand_in::kNoContext);
}

TEST_F(Launches, MayComeFromAThreadWithNoContext) {
  std::thread([&] {
    EXPECT_THAT(run(on_gpu(1, forward_problem(kShape)), nullptr), AreAllOn(1, nullptr));
    EXPECT_EQ(stand_in_current_device(), stand_in::kNoContext);
  }).join();
}

TEST_F(Launches, AFailedOneIsReportedAndLeavesTheContextAlone) {
  stand_in::Stream of_other_device{.id = 2, .device = 0};
  EXPECT_THAT([&] { run(on_gpu(1, forward_problem(kShape)), &of_other_device); },
              Refuses("failed to launch", FULMEN_DEVICE_ERROR));
  EXPECT_EQ(stand_in_current_device(), stand_in::kNoContext);
}

TEST_F(Launches, OnlyPrepareLoadsAllocatesOrSynchronises) {
  stand_in::Stream stream{.id = 3, .device = 0};
  for (const Problem& sample : sample_problems()) {
    const Problem problem = on_gpu(0, sample);
    const auto before = slow_calls();
    const Plan plan(problem);
    EXPECT_STREQ(plan.describe().backend, "hopper");
    EXPECT_EQ(slow_calls(), before);

    plan.prepare();
    const auto prepared = slow_calls();
    plan.run(arguments_for(problem, plan, &stream));
    EXPECT_EQ(slow_calls(), prepared);
  }
  EXPECT_THAT(driver_.launches, AreAllOn(0, &stream));
}

TEST_F(Launches, AFirstRunMayBeCaptured) {
  stand_in::Graph graph;
  stand_in::Stream stream{.id = 4, .device = 0, .capturing = &graph};
  driver_.global_capture = &graph;
  for (const Problem& problem : sample_problems()) {
    EXPECT_THAT(run(on_gpu(0, problem), &stream), AreAllOn(0, &stream));
  }
  driver_.global_capture = nullptr;
  EXPECT_FALSE(graph.invalidated);
}

TEST_F(Launches, ARefusedRunMakesNone) {
  const Problem problem = on_gpu(0, forward_problem(kShape));
  const Plan plan(problem);
  Arguments arguments = arguments_for(problem, plan, nullptr);
  const auto attempt = [&] { plan.run(arguments); };
  arguments.v = static_cast<const char*>(arguments.v) + 8;
  EXPECT_THAT(attempt, Refuses("off a 16-byte boundary. Set v.unaligned"));
  arguments.parallel_for = [](void*, int32_t, void (*)(void*, int32_t), void*) {};
  EXPECT_THAT(attempt, Refuses("parallel_for is set, but the problem is on a CUDA device"));
  EXPECT_THAT([&] { Plan(on_gpu(2, problem)); }, Refuses("device_index is 2", FULMEN_UNAVAILABLE));
  EXPECT_THAT(driver_.launches, IsEmpty());
}

TEST_F(Launches, ABatchWithLengthsThatNoTensorMapSpansGoesToThePortableKernels) {
  const auto family_for = [](int64_t rows_between_entries) -> std::string {
    Shape shape = kShape;
    shape.batch = 2;
    Problem problem = on_gpu(0, backward_problem(shape));
    problem.k_lengths = compact(FULMEN_INT32, {2});
    problem.dv.strides[0] = rows_between_entries * problem.dv.strides[1];
    return Plan(problem).describe().backend;
  };
  EXPECT_EQ(family_for((1 << 30) - kShape.keys), "hopper");
  EXPECT_EQ(family_for((1 << 30) - kShape.keys + 1), "portable");
}

TEST_F(Launches, TheFamilyFollowsTheProblemUnlessTheEnvironmentNamesOne) {
  const auto family_for = [](const Shape& shape) -> std::string {
    return Plan(on_gpu(0, backward_problem(shape))).describe().backend;
  };
  const Shape fp32{.dim = 64, .v_dim = 64, .dtype = FULMEN_FLOAT32};
  const Shape wide{.dim = 64, .v_dim = 513, .dtype = FULMEN_BFLOAT16};
  EXPECT_EQ(family_for(kShape), "hopper");
  EXPECT_EQ(family_for({.dim = 64, .v_dim = 512, .dtype = FULMEN_BFLOAT16}), "hopper");
  EXPECT_EQ(family_for(fp32), "portable");
  EXPECT_EQ(family_for(wide), "portable");

  setenv("FULMEN_GPU_KERNELS", "portable", 1);
  EXPECT_EQ(family_for(kShape), "portable");
  setenv("FULMEN_GPU_KERNELS", "hopper", 1);
  EXPECT_EQ(family_for(kShape), "hopper");
  EXPECT_THAT([&] { family_for(fp32); },
              Refuses("is hopper, but q, k and v are float32", FULMEN_UNSUPPORTED));
  EXPECT_THAT([&] { family_for(wide); },
              Refuses("is hopper, but the head dims are 64 and 513", FULMEN_UNSUPPORTED));
  setenv("FULMEN_GPU_KERNELS", "Portable", 1);
  EXPECT_THAT([&] { family_for(kShape); },
              Refuses("FULMEN_GPU_KERNELS is \"Portable\", but must be hopper, portable"));
  unsetenv("FULMEN_GPU_KERNELS");
}

TEST_F(Launches, DeterministicChangesOnlyThePortableBackwardKernel) {
  const Shape fp32{.dim = 64, .v_dim = 64, .dtype = FULMEN_FLOAT32};
  Problem forward = on_gpu(0, forward_problem(fp32));
  Problem backward = on_gpu(0, backward_problem(fp32));
  forward.deterministic = backward.deterministic = 1;
  EXPECT_THAT(Plan(forward).describe().kernel, testing::MatchesRegex("portable-.*[0-9]"));
  EXPECT_THAT(Plan(backward).describe().kernel, testing::MatchesRegex("portable-.*-ordered"));
}

TEST_F(Launches, ACacheIsRepackedOnlyIfItsRowsAreNotAligned) {
  for (const char* family : {"hopper", "portable"}) {
    const ScopedVariable variable("FULMEN_GPU_KERNELS", family);
    Problem problem = cached(1 << 20, 16);
    for (const fulmen_dtype dtype : {FULMEN_BFLOAT16, FULMEN_FLOAT8_E4M3, FULMEN_HIFLOAT8}) {
      problem.k.dtype = problem.v.dtype = dtype;
      EXPECT_EQ(Plan(problem).workspace_bytes(), 0);
    }
    problem.q_tail = problem.q;
    problem.k_tail = problem.k;
    EXPECT_STREQ(Plan(problem).describe().repacked, "q, q_tail");
    problem.v.unaligned = 1;
    EXPECT_STREQ(Plan(problem).describe().repacked, "q, q_tail, k, k_tail, v");
  }
}

TEST_F(Launches, OneKernelServesEveryPageSizeAndOneMoreAppendsAndReports) {
  const cu::Handle kernel = run(cached(9, 16), nullptr).at(0).function;
  for (const int64_t page_size : {1, 3, 8, 48, 128, 1000}) {
    // With room for over 2048 keys, so few queries would go to the decode kernels.
    EXPECT_THAT(run(cached(2, page_size), nullptr),
                testing::ElementsAre(Field(&Launch::function, kernel)));
  }
  Problem problem = cached(9, 16);
  problem.new_k = problem.new_v = compact(kShape.dtype, {2, 5, kShape.kv_heads, 64});
  const Plan plan(problem);
  Arguments arguments = arguments_for(problem, plan, nullptr);
  arguments.status = reinterpret_cast<int32_t*>(uintptr_t{1} << 20);
  plan.run(arguments);
  EXPECT_THAT(driver_.launches, testing::ElementsAre(testing::_, Field(&Launch::function, kernel)));
}

TEST_F(Launches, WeightsOverACacheOfEightBitsAreRefused) {
  Problem problem = cached(9, 16);
  problem.weights = compact(kFloat, {2, 4, 128, 144});
  EXPECT_NO_THROW(planning(problem)());
  problem.k.dtype = problem.v.dtype = FULMEN_FLOAT8_E4M3;
  EXPECT_THAT(planning(problem),
              Refuses("do not compute the weights over a cache of 8 bits", FULMEN_UNSUPPORTED));
}

TEST_F(Launches, BatchInvariantTilesDoNotFollowTheLengths) {
  const auto kernel_for = [](int64_t queries, int32_t is_invariant) -> std::string {
    Shape shape = kShape;
    shape.queries = queries;
    Problem problem = cached(9, 16, shape);
    problem.batch_invariant = is_invariant;
    problem.free_multiprocessors = 131;  // The tallest tiles are only for a GPU that they fill.
    return Plan(problem).describe().kernel;
  };
  EXPECT_NE(kernel_for(128, 0), kernel_for(256, 0));
  EXPECT_EQ(kernel_for(128, 1), kernel_for(256, 1));
}

TEST_F(Launches, LeaveTheFreeMultiprocessorsAlone) {
  Shape shape = kShape;
  shape.queries = 65536;
  Problem problem = on_gpu(0, forward_problem(shape));
  const auto all = static_cast<int32_t>(run(problem, nullptr).at(0).blocks);
  problem.free_multiprocessors = all - 1;
  EXPECT_EQ(run(problem, nullptr).at(0).blocks, 1);
  EXPECT_THAT(planning(problem, &fulmen_problem::free_multiprocessors, all),
              Refuses("multiprocessors, and attention needs at least one"));
  // Two of these blocks share one.
  const ScopedVariable variable("FULMEN_GPU_KERNELS", "portable");
  EXPECT_EQ(run(problem, nullptr).at(0).blocks, 2);
}

// Permutes the axes in memory, and may pad, reverse or broadcast each, or misalign the whole.
void scramble(fulmen_layout& layout, bool is_input, std::mt19937& random) {
  const auto one_in = [&](unsigned n) { return random() % n == 0; };
  std::array<int, 4> innermost_first{3, 2, 1, 0};
  std::shuffle(innermost_first.begin() + (one_in(8) ? 0 : 1), innermost_first.end(), random);
  int64_t stride = 1;
  for (const int axis : innermost_first) {
    layout.strides[axis] = is_input && one_in(12) ? 0 : one_in(12) ? -stride : stride;
    stride *= std::max<int64_t>(layout.shape[axis], 1);
    if (one_in(4)) stride += one_in(2) ? 8 : 3;
  }
  layout.unaligned = one_in(8) ? 1 : 0;
}

// The stand-in refuses a tensor map or a grid that breaks the driver's rules.
TEST_F(Launches, ATileMapsSizeFollowsFromTheMasksAlone) {
  const auto bytes_for = [](Problem problem, int64_t heads_stride) {
    problem.mask = compact(FULMEN_BOOL, {2, 4, 128, 128});
    problem.mask.strides[1] = heads_stride;
    return Plan(on_gpu(0, problem)).tile_map_bytes();
  };
  Shape other = kShape;
  other.dtype = kFloat;
  other.dim = 300;
  Problem banded = backward_problem(other);
  banded.right = {FULMEN_TOP_LEFT, 0};
  // A bit for each score that is stored, and a little for the cells.
  const size_t bytes = bytes_for(forward_problem(kShape), 0);
  EXPECT_THAT(bytes, AllOf(testing::Gt(2 * 128 * 128 / 8), testing::Lt(2 * 128 * 128 / 4)));
  EXPECT_EQ(bytes_for(banded, 0), bytes);
  EXPECT_GT(bytes_for(banded, int64_t{128} * 128), 8 * 128 * 128 / 8);
}

TEST_F(Launches, WhatTheKernelsCannotReadInPlaceIsNamed) {
  const auto repacked = [](const Problem& problem) {
    return std::string(Plan(on_gpu(0, problem)).describe().repacked);
  };
  Problem tails = backward_problem(kShape);
  tails.q_tail = tails.dq_tail = tails.q;
  tails.k_tail = tails.dk_tail = tails.k;
  tails.out.dtype = kFloat;
  EXPECT_EQ(repacked(tails), "q, q_tail, k, k_tail, out, dq, dq_tail, dk, dk_tail");
  Problem narrow = forward_problem(kShape);
  narrow.q.dtype = narrow.k.dtype = narrow.v.dtype = FULMEN_FLOAT8_E4M3;
  narrow.out.dtype = kFloat;
  EXPECT_EQ(repacked(narrow), "v");  // FP8 tensor cores take only its transpose.
  narrow.q.dtype = narrow.k.dtype = narrow.v.dtype = FULMEN_FLOAT8_E5M2;
  EXPECT_EQ(repacked(narrow), "q, k, v");
  narrow.out.dtype = FULMEN_FLOAT16;
  EXPECT_EQ(repacked(narrow), "q, k, v, out");
}

// There are 2^37 scores. Their 2^21 rows take 32 MB, and the parts of a sum at most 26.
TEST_F(Launches, ASummedGradientNeedsNoWorkspaceOfTheScoresSize) {
  Shape shape = kShape;
  shape.batch = 8;
  shape.queries = shape.keys = 65536;
  Problem problem = on_gpu(0, backward_problem(shape));
  for (const auto& [queries, keys] : {std::pair{1, 1}, {1, 65536}, {65536, 1}, {65536, 65536}}) {
    problem.bias = compact(FULMEN_BFLOAT16, {1, 1, queries, keys});
    problem.dbias = {};
    const size_t without = Plan(problem).workspace_bytes();
    problem.dbias = problem.bias;
    EXPECT_LT(Plan(problem).workspace_bytes() - without, 58 << 20);
  }
}

TEST_F(Launches, TheDriverAcceptsThoseOfAnyLayout) {
  std::mt19937 random(3);
  const auto pick = [&](std::initializer_list<int64_t> values) {
    return std::data(values)[random() % values.size()];
  };
  for (int trial = 0; trial < 2000; ++trial) {
    SCOPED_TRACE(trial);
    const int64_t kv_heads = pick({1, 1, 3});
    const Shape shape{.batch = pick({0, 1, 1, 2, 5, 70}),
                      .queries = pick({0, 1, 7, 128, 129, 1000}),
                      .keys = pick({0, 1, 7, 128, 129, 1000}),
                      .heads = kv_heads * pick({0, 1, 1, 1, 2, 4}),
                      .kv_heads = kv_heads,
                      .dim = pick({1, 8, 46, 64, 64}),
                      .v_dim = pick({1, 8, 46, 64, 64}),
                      .dtype = FULMEN_BFLOAT16};
    Problem p = on_gpu(0, trial % 2 == 0 ? forward_problem(shape) : backward_problem(shape));
    if (shape.batch == 1 && trial % 3 == 0) {
      p.q_offsets = p.k_offsets = compact(FULMEN_INT32, {pick({1, 2, 50})});
    }
    for (fulmen_layout* input : {&p.q, &p.k, &p.v, &p.dout}) scramble(*input, true, random);
    for (fulmen_layout* output : {&p.out, &p.dq, &p.dk, &p.dv}) scramble(*output, false, random);
    std::vector<Launch> launches;
    ASSERT_NO_THROW(launches = run(p, nullptr));
    if (elements(p.out) > 0) {
      ASSERT_THAT(launches, AreAllOn(0, nullptr));
    }
  }
}

}  // namespace
}  // namespace fulmen::test
