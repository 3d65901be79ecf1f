// Compiles the plain kernels and a sample of the rest, and reads what ptxas says. Needs no GPU.
#include <gmock/gmock.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <thread>

#include "gpu/compiler.hpp"
#include "gpu/decode/programs.hpp"
#include "gpu/features.hpp"
#include "gpu/helper_programs.hpp"
#include "gpu/hopper/plan.hpp"
#include "gpu/hopper/wide.hpp"
#include "gpu/portable/plan.hpp"
#include "gpu/score_sum.hpp"
#include "problem/error.hpp"

namespace fulmen::test {
namespace {

using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;

bool compiles_all() { return std::getenv("FULMEN_COMPILE_ALL") != nullptr; }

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

// A Hopper kernel that loads biases itself may spill around those loads, which ptxas starts as
// early as it can.
int allowed_stack_bytes(const std::string& name) {
  const bool loads_biases =
      testing::Value(name, testing::ContainsRegex("^(for|back)ward-.*(bias|relative)")) &&
      !testing::Value(name, HasSubstr("-staged"));
  return loads_biases ? 128 : 0;
}

void expect_clean_compile(const gpu::Program& program) {
  SCOPED_TRACE(program.name + " for " + program.arch);
  const auto start = std::chrono::steady_clock::now();
  gpu::Compiled compiled;
  ASSERT_NO_THROW(compiled = gpu::compile(program));
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  std::printf("%5.2f s  %-6s  %s\n", time.count(), program.arch.c_str(), program.name.c_str());
  EXPECT_THAT(compiled.log, HasSubstr("bytes spill stores")) << "ptxas gave no report.";
  std::vector<std::string> found = complaints(compiled.log);
  std::erase_if(found, [&](const std::string& line) {
    const size_t words = std::min(line.find(" bytes stack frame"), line.find(" bytes cumulative"));
    if (words == std::string::npos) return false;
    const int bytes = std::stoi(line.substr(line.rfind(' ', words - 1)));
    return bytes > 0 && bytes <= allowed_stack_bytes(program.name);
  });
  EXPECT_THAT(found, IsEmpty());
}

void expect_clean_compiles(const std::vector<gpu::Program>& programs) {
  ASSERT_FALSE(programs.empty());
  std::atomic<size_t> next = 0;
  std::vector<std::jthread> threads(std::clamp(std::thread::hardware_concurrency(), 1U, 16U));
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (size_t i = next++; i < programs.size(); i = next++) expect_clean_compile(programs[i]);
    });
  }
}

// Every structure. The two types take turns, unless FULMEN_COMPILE_ALL is set.
TEST(Kernels, EveryHopperProgramCompilesWithoutSpillsOrLostPerformance) {
  std::vector<gpu::Program> programs = hopper::all_programs();
  if (!compiles_all()) {
    std::erase_if(programs, [](const gpu::Program& program) {
      const auto has = [&](const char* word) {
        return program.name.find(word) != std::string::npos;
      };
      const bool turn = has("-packed") != has("-ranges");
      return has(turn != (has("-ordered") || has("-scale-first")) ? "-bf16-" : "-fp16-");
    });
  }
  expect_clean_compiles(programs);
}

TEST(Kernels, HopperProgramsWithFeaturesCompileWithoutSpillsOrLostPerformance) {
  const bool all = compiles_all();
  std::vector<gpu::Program> programs = hopper::sample_programs(all);
  std::erase_if(programs, [&](const gpu::Program& program) {
    return !all && allowed_stack_bytes(program.name) > 0 &&
           program.name.find("-d128-") == std::string::npos;
  });
  expect_clean_compiles(programs);
}

TEST(Kernels, HopperProgramsWithCachesCompileWithoutSpillsOrLostPerformance) {
  expect_clean_compiles(hopper::sample_cache_programs(compiles_all()));
}

TEST(Kernels, WideHopperProgramsCompileWithoutSpillsOrLostPerformance) {
  expect_clean_compiles(hopper::sample_wide_programs());
}

// The limits are those of the CUDA programming guide's table of compute capabilities.
std::vector<gpu::DeviceProperties> portable_devices() {
  const auto device = [](int major, int minor, int kilobytes) {
    return gpu::DeviceProperties{0, "", major, minor, 1, kilobytes * 1024};
  };
  return {device(8, 0, 163), device(8, 6, 99),   device(8, 9, 99),
          device(9, 0, 227), device(10, 0, 227), device(12, 0, 99)};
}

std::vector<portable::Options> portable_options() {
  std::vector<portable::Options> options{{.deterministic = true}};
  for (const Features& features : gpu::sample_features(false)) {
    options.push_back({features, options.size() % 2 == 0});
  }
  for (const CacheKind cache : {CacheKind::kPlain, CacheKind::kEightBit}) {
    options.push_back({.cache = cache});
    options.push_back({.features = {.mapped = true, .softcap = true}, .cache = cache});
  }
  options.push_back({.looping = true});
  options.push_back({.deterministic = true, .looping = true});
  return options;
}

// Each kernel asserts that what it declares fits the bytes that it is launched with.
TEST(Kernels, EveryPortableProgramFitsItsDevicesSharedMemory) {
  for (const gpu::DeviceProperties& device : portable_devices()) {
    auto programs = portable::all_programs(device);
    EXPECT_GT(programs.size(), 20);
    for (const portable::Options& options : portable_options()) {
      std::ranges::copy(portable::all_programs(device, options), std::back_inserter(programs));
    }
    for (const auto& [program, shared_bytes] : programs) {
      EXPECT_LE(shared_bytes, device.shared_bytes) << program.name << " for " << program.arch;
    }
  }
}

// Every tiling on every architecture. The two 16-bit types take turns, unless FULMEN_COMPILE_ALL is
// set.
TEST(Kernels, PortableProgramsCompileWithoutSpills) {
  const bool all = compiles_all();
  std::vector<gpu::Program> programs;
  bool turn = false;
  for (const gpu::DeviceProperties& device : portable_devices()) {
    turn = !turn;
    for (const auto& [program, shared_bytes] : portable::all_programs(device)) {
      const bool is_left_out = program.name.find(turn ? "-fp16-" : "-bf16-") != std::string::npos;
      if (all || !is_left_out) programs.push_back(program);
    }
  }
  expect_clean_compiles(programs);
}

// There are too many to compile, unless FULMEN_COMPILE_ALL is set. So the options, the devices and
// the tilings of both passes take turns.
TEST(Kernels, PortableProgramsWithFeaturesCompileWithoutSpills) {
  const auto devices = portable_devices();
  const auto options = portable_options();
  const bool all = compiles_all();
  std::vector<gpu::Program> programs;
  for (size_t turn = 0; turn < options.size() * (all ? devices.size() : 1); ++turn) {
    auto choices =
        portable::all_programs(devices[(all ? turn / options.size() : turn) % devices.size()],
                               options[turn % options.size()]);
    const char* pass = turn % 2 == 0 && options[turn % options.size()].cache == CacheKind::kNone
                           ? "-backward-"
                           : "-forward-";
    std::erase_if(choices, [&](const portable::SizedProgram& x) {
      return x.program.name.find(all ? "portable-" : pass) == std::string::npos;
    });
    for (size_t i = 0; i < choices.size(); ++i) {
      if (all || i == (1 + 5 * turn) % choices.size()) programs.push_back(choices[i].program);
    }
  }
  expect_clean_compiles(programs);
}

// Unless FULMEN_COMPILE_ALL is set, these are one wgmma kernel, and two others for each device.
TEST(Kernels, DecodeProgramsFitAndCompileWithoutSpills) {
  std::vector<gpu::Program> programs;
  size_t turn = 0;
  for (const gpu::DeviceProperties& device : portable_devices()) {
    const std::vector<decode::Config> configs = decode::all_configs(device);
    for (size_t n = 0; n < configs.size(); ++n) {
      const decode::Config& config = configs[n];
      EXPECT_LE(config.shared_bytes(), device.shared_bytes);
      const bool is_sampled =
          n == 11 * turn % configs.size() || (config.wgmma && config.element == Element::kBfloat16);
      if (compiles_all() || is_sampled) programs.push_back(decode::program_of(config, device));
    }
    const std::vector<decode::Config> extras = decode::sample_extra_configs(device);
    for (size_t n = 0; n < extras.size(); ++n) {
      EXPECT_LE(extras[n].shared_bytes(), device.shared_bytes);
      if (compiles_all() || n == turn) programs.push_back(decode::program_of(extras[n], device));
    }
    ++turn;
  }
  expect_clean_compiles(programs);
}

// The programs take the architectures by turns, unless FULMEN_COMPILE_ALL is set.
TEST(Kernels, HelperProgramsCompileWithoutSpills) {
  const bool all = compiles_all();
  const std::vector<std::string> archs{"sm_90a", "sm_80", "sm_100", "sm_120"};
  std::vector<gpu::Program> programs;
  for (size_t a = 0; a < archs.size(); ++a) {
    std::vector<gpu::Program> some = gpu::sample_sum_programs(archs[a]);
    for (const auto program : {gpu::append_program, gpu::copy_program, gpu::masks_program,
                               gpu::rows_program, gpu::rewrite_program}) {
      some.push_back(program(archs[a]));
    }
    for (size_t n = 0; n < some.size(); ++n) {
      if (all || n % archs.size() == a) programs.push_back(some[n]);
    }
  }
  expect_clean_compiles(programs);
}

TEST(Kernels, AGpuThatNvrtcDoesNotKnowIsNamedWithTheFix) {
  const gpu::DeviceProperties future{0, "", 99, 0, 1, 227 * 1024};
  EXPECT_THAT([&] { gpu::compile(portable::all_programs(future).back().program); },
              testing::ThrowsMessage<Failure>(HasSubstr(
                  "does not know this GPU's architecture, sm_990. Install a newer NVRTC")));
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
