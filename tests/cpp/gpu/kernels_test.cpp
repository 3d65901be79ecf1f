// Compiles every kernel that a plan can ask for, and reads what ptxas says of it. Needs no GPU.
#include <gmock/gmock.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <sstream>
#include <thread>

#include "gpu/compiler.hpp"
#include "gpu/hopper/plan.hpp"

namespace fulmen::test {
namespace {

using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;

// ptxas reports a serialised wgmma as mere information, so the words must be looked for.
std::vector<std::string> complaints(const std::string& log) {
  const testing::Matcher<const std::string&> is_complaint = testing::ContainsRegex(
      "[1-9][0-9]* bytes (stack frame|spill|cumulative stack)|Potential Performance Loss|"
      "is injected|ignored|C75[0-9][0-9]|[Ww]arning");
  std::vector<std::string> found;
  std::istringstream lines(log);
  for (std::string line; std::getline(lines, line);) {
    if (is_complaint.Matches(line)) found.push_back(line);
  }
  return found;
}

void expect_clean_compile(const gpu::Program& program) {
  SCOPED_TRACE(program.name);
  const auto start = std::chrono::steady_clock::now();
  gpu::Compiled compiled;
  ASSERT_NO_THROW(compiled = gpu::compile(program));
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  std::printf("%5.2f s  %s\n", time.count(), program.name.c_str());
  EXPECT_THAT(compiled.log, HasSubstr("bytes spill stores")) << "ptxas gave no report.";
  EXPECT_THAT(complaints(compiled.log), IsEmpty());
}

TEST(Kernels, EveryHopperProgramCompilesWithoutSpillsOrLostPerformance) {
  const std::vector<gpu::Program> programs = hopper::all_programs();
  ASSERT_FALSE(programs.empty());
  std::atomic<size_t> next = 0;
  std::vector<std::jthread> threads(std::clamp(std::thread::hardware_concurrency(), 1U, 16U));
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (size_t i = next++; i < programs.size(); i = next++) expect_clean_compile(programs[i]);
    });
  }
}

TEST(Kernels, APlantedStackFrameIsCaught) {
  const gpu::Program program{"stack", R"(
extern "C" __global__ void kernel(int* x) {
  int table[500];
  for (int i = 0; i < 500; ++i) table[i] = x[i];
  *x = table[x[500]];
})",
                             "sm_90a"};
  EXPECT_THAT(complaints(gpu::compile(program).log), Contains(HasSubstr("2000 bytes stack frame")));
}

// The accumulator is changed while the first product may still be running.
TEST(Kernels, APlantedWgmmaHazardIsCaught) {
  const gpu::Program program{"hazard", R"(
extern "C" __global__ void kernel(float* x, unsigned long long a, unsigned long long b) {
  float d[4] = {x[0], x[1], x[2], x[3]};
  asm volatile("wgmma.fence.sync.aligned;");
  for (int i = 0; i < 2; ++i) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(a), "l"(b));
    d[0] *= x[4];
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
  for (int i = 0; i < 4; ++i) x[i] = d[i];
})",
                             "sm_90a"};
  EXPECT_THAT(complaints(gpu::compile(program).log), Contains(HasSubstr("(C75")));
}

}  // namespace
}  // namespace fulmen::test
