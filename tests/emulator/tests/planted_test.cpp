// Plants one fault at a time in a copy of the kernels' sources, and expects it to be caught.
#include <algorithm>
#include <fstream>
#include <iostream>

#include "conformance/gpu.hpp"
#include "conformance/reference.hpp"
#include "gpu/cache.hpp"
#include "gpu/sources.hpp"
#include "gpu/support.hpp"
#include "tests/probe.hpp"

namespace fulmen::gpu_test {
namespace {

// Causal, with more work items than multiprocessors, and more key blocks than stages.
[[noreturn]] void attend_and_exit() {
  std::string fault;
  try {
    conformance::Attention attention({.dtype = FULMEN_FLOAT16,
                                      .queries = 390,
                                      .keys = 520,
                                      .heads = 2,
                                      .qk_dim = 128,
                                      .v_dim = 128,
                                      .right = conformance::kCausal});
    run_on_gpu(attention, FULMEN_FORWARD);
    run_on_gpu(attention, FULMEN_BACKWARD);
    fault = compare_with_reference(attention);
  } catch (const std::runtime_error& error) {
    fault = error.what();
  }
  std::cerr << fault;
  std::cout << fault << std::endl;
  std::_Exit(fault.empty() ? 0 : 1);
}

// A process loads each program once, so each fault gets a process of its own.
class Planted : public EmulatorOnly {
 protected:
  Planted() { GTEST_FLAG_SET(death_test_style, "threadsafe"); }
  ~Planted() override {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

  void expect_caught(std::string_view path, std::string_view right, std::string_view wrong,
                     const char* report) {
    const auto sources = gpu::embedded_sources();
    const auto file = std::ranges::find(sources, path, &gpu::SourceFile::path);
    ASSERT_NE(file, sources.end());
    std::string text = file->text;
    ASSERT_NE(text.find(right), std::string::npos)
        << path << " no longer holds '" << right << "'. Plant the fault where that has moved.";
    text.replace(text.find(right), right.size(), wrong);
    std::filesystem::create_directories((folder_ / path).parent_path());
    std::ofstream(folder_ / path) << text;

    EXPECT_EXIT(attend_and_exit(), testing::ExitedWithCode(1), report);
  }

 private:
  // The child runs the test again up to EXPECT_EXIT, so it must arrive at the same folder.
  std::filesystem::path folder_ =
      gpu::DiskCache::from_environment().folder() /
      concat("planted-", testing::UnitTest::GetInstance()->current_test_info()->name());
  test::ScopedVariable variable_{"FULMEN_EMULATOR_PATCHES", folder_.string()};
};

// Which comes first depends on the order of the warps.
constexpr const char* kAnySymptom = "race: |more than its 1 arrivals|out.* is -?nan";

TEST_F(Planted, WithoutAFaultTheProblemPasses) {
  EXPECT_EXIT(attend_and_exit(), testing::ExitedWithCode(0), "");
}

TEST_F(Planted, ADroppedWaitForALoadIsCaught) {
  expect_caught("hopper/forward.cuh", "    queries_.acquire();\n", "", kAnySymptom);
}

TEST_F(Planted, ADroppedWaitForAProductIsCaught) {
  expect_caught("hopper/forward.cuh", "finish<kPending>(s_);", "", kAnySymptom);
}

TEST_F(Planted, ADroppedWaitForAStoreIsARace) {
  expect_caught("hopper/backward_courier.cuh", "    wait_for_stores();\n", "",
                "race: a store overwrites");
}

TEST_F(Planted, ADroppedReleaseIsADeadlock) {
  expect_caught("hopper/forward.cuh", "(o_);\n    values_.release();",
                "(o_);\n    values_.advance();", "deadlock.*waiting on the mbarrier.*forward.cuh");
}

// The distance between V's slabs is halved.
TEST_F(Planted, AWrongDescriptorGivesAWrongOutput) {
  expect_caught("hopper/mma.cuh", "(kDepth * kRowUnits << 16)", "(kDepth * kRowUnits << 15)",
                "out is off by");
}

TEST_F(Planted, AMaskThatIsOffByOneGivesAWrongOutput) {
  expect_caught("common/mask.cuh", "visible.end - first", "visible.end + 1 - first",
                "out is off by");
}

}  // namespace
}  // namespace fulmen::gpu_test
