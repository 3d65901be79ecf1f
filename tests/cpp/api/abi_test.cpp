// What a program built against one release may rely on in another, and the C++ wrapper.
#include <gmock/gmock.h>

#include <cstddef>
#include <thread>

#include "api/support.hpp"

namespace fulmen::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FloatEq;
using testing::HasSubstr;

// The struct as a later release might declare it.
template <class Struct>
struct Newer {
  explicit Newer(const Struct& fields) : known(fields) { known.size = sizeof(Newer); }

  Struct known;
  int64_t added = 0;
};

TEST(Abi, ANewerProblemIsAcceptedUnlessItSetsWhatWeDoNotKnow) {
  Newer<fulmen_problem> problem(forward_problem());
  EXPECT_NO_THROW(Plan{problem.known});
  problem.added = 1;
  EXPECT_THAT([&] { Plan{problem.known}; }, Refuses("Use a newer library", FULMEN_UNSUPPORTED));
}

TEST(Abi, NewerArgumentsAreAcceptedUnlessTheySetWhatWeDoNotKnow) {
  const Ramp ramp(forward_problem());
  Newer<fulmen_arguments> arguments(ramp.arguments);
  ramp.plan.run(arguments.known);
  EXPECT_THAT(ramp.out, Each(FloatEq(4)));
  arguments.added = int64_t{1} << 56;
  EXPECT_THAT([&] { ramp.plan.run(arguments.known); },
              Refuses("arguments sets a field", FULMEN_UNSUPPORTED));
}

TEST(Abi, NothingIsReadPastAnOlderStruct) {
  Problem problem = forward_problem();
  problem.size = offsetof(fulmen_problem, has_scale);
  problem.scale = kNan;
  Ramp ramp(problem);
  ramp.arguments.size = offsetof(fulmen_arguments, stream);
  ramp.arguments.stream = &ramp;
  ramp.run();
  EXPECT_THAT(ramp.out, Each(FloatEq(4)));
}

TEST(Abi, InfoIsWrittenToTheCallersSize) {
  const Plan plan(forward_problem());
  fulmen_plan_info older{};
  older.size = offsetof(fulmen_plan_info, query_tile);
  older.query_tile = -1;
  check(fulmen_plan_describe(plan.get(), &older));
  EXPECT_STREQ(older.backend, "cpu");
  EXPECT_EQ(older.query_tile, -1);

  Newer<fulmen_plan_info> newer({});
  newer.added = -1;
  check(fulmen_plan_describe(plan.get(), &newer.known));
  EXPECT_EQ(newer.known.size, sizeof(newer));
  EXPECT_GT(newer.known.query_tile, 0);
  EXPECT_EQ(newer.added, 0);
  EXPECT_EQ(newer.known.kernel, older.kernel) << "The strings must live as long as the plan.";
}

TEST(Abi, ASizeThatWasNotSetIsRefused) {
  Problem problem = forward_problem();
  for (const size_t size : {size_t{0}, sizeof(void*), sizeof(problem) - 1, size_t{1} << 40}) {
    problem.size = size;
    EXPECT_THAT([&] { Plan{problem}; }, Refuses("problem->size is " + std::to_string(size)));
  }
}

TEST(Abi, NullPointersAreRefusedByName) {
  const Problem problem = forward_problem();
  const Ramp ramp(problem);
  const fulmen_plan* plan = ramp.plan.get();
  fulmen_plan* created = nullptr;
  size_t bytes = 0;
  fulmen_plan_info info = ramp.plan.describe();
  const auto expect_refused = [](fulmen_status status, const std::string& name) {
    EXPECT_EQ(status, FULMEN_INVALID_ARGUMENT);
    EXPECT_EQ(fulmen_last_error(), name + " is null.");
  };
  expect_refused(fulmen_plan_create(nullptr, &created), "problem");
  expect_refused(fulmen_plan_create(&problem, nullptr), "plan");
  expect_refused(fulmen_plan_create_for(nullptr, 90, &created), "problem");
  expect_refused(fulmen_kernel_cache_folder(nullptr), "folder");
  expect_refused(fulmen_plan_workspace_bytes(plan, nullptr), "bytes");
  expect_refused(fulmen_plan_workspace_bytes(nullptr, &bytes), "plan");
  expect_refused(fulmen_plan_describe(plan, nullptr), "info");
  expect_refused(fulmen_plan_describe(nullptr, &info), "plan");
  expect_refused(fulmen_plan_run(plan, nullptr), "arguments");
  expect_refused(fulmen_plan_run(nullptr, &ramp.arguments), "plan");
  expect_refused(fulmen_plan_prepare(nullptr), "plan");
  expect_refused(fulmen_plan_tile_map_bytes(plan, nullptr), "bytes");
  expect_refused(fulmen_plan_tile_map_bytes(nullptr, &bytes), "plan");
  expect_refused(fulmen_plan_build_tile_map(plan, nullptr), "arguments");
  expect_refused(fulmen_plan_build_tile_map(nullptr, &ramp.arguments), "plan");
  expect_refused(fulmen_dropout_pattern(nullptr, nullptr), "pattern");
  expect_refused(fulmen_system_report(nullptr), "report");
  expect_refused(fulmen_add_nvrtc_folder(nullptr), "folder");
  fulmen_plan_destroy(created);
}

TEST(Abi, EachThreadKeepsItsLastError) {
  EXPECT_NE(fulmen_plan_prepare(nullptr), FULMEN_OK);
  std::thread([] {
    EXPECT_STREQ(fulmen_last_error(), "");
    EXPECT_NE(fulmen_system_report(nullptr), FULMEN_OK);
  }).join();
  Plan(forward_problem()).prepare();
  EXPECT_STREQ(fulmen_last_error(), "plan is null.");
}

TEST(Abi, OnePlanRunsOnSeveralThreadsAtOnce) {
  const Problem problem = forward_problem({.queries = 100, .keys = 127});
  const Plan shared(problem);
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      const Ramp ramp(problem);
      for (int i = 0; i < 5; ++i) shared.run(ramp.arguments);
      EXPECT_THAT(ramp.out, Each(FloatEq(64)));
      EXPECT_STREQ(shared.describe().backend, "cpu");
    });
  }
}

TEST(Abi, TheReportHasALineForEachPart) {
  const std::string report = system_report();
  EXPECT_THAT(report, testing::MatchesRegex("([^:\n]+: [^\n]+\n)+"));
  EXPECT_THAT(report, testing::StartsWith(std::string("version: ") + fulmen_version()));
  for (const char* name : {"\ndriver: ", "\nnvrtc: ", "\nkernel cache: "}) {
    EXPECT_THAT(report, HasSubstr(name));
  }
}

TEST(Wrapper, LayoutsDescribeTheirMemory) {
  const fulmen_layout layout = transposed(compact(kFloat, {2, 3, 5, 7}), 1, 2);
  EXPECT_THAT(layout.shape, ElementsAre(2, 5, 3, 7));
  EXPECT_THAT(layout.strides, ElementsAre(105, 7, 35, 1));
  EXPECT_THAT([] { compact(kFloat, {1, 2, 3, 4, 5}); }, Refuses("at most 4 axes"));
  EXPECT_THAT([] { strided(kFloat, {1, 2}, {1}); }, Refuses("strides has 1"));
  EXPECT_THAT([] { transposed(compact(kFloat, {1, 2}), 0, 2); }, Refuses("rank of 2"));
}

}  // namespace
}  // namespace fulmen::test
