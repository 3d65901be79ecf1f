// How the driver and NVRTC are found. Each is loaded once, so each case needs a process of its own.
#include <gmock/gmock.h>

#include <cstdlib>
#include <iostream>
#include <string>
#include <string_view>

#include "api/support.hpp"
#include "gpu/device.hpp"
#include "gpu/nvrtc.hpp"
#include "gpu/support.hpp"
#include "gpu/system.hpp"
#include "problem/error.hpp"
#include "stand_in/driver.hpp"

// The linker sends the library's dlopen calls here, which hides the machine's own CUDA: outside the
// stand-ins' folder only what is loaded already can be found.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" void* __real_dlopen(const char* name, int flags);
extern "C" void* __wrap_dlopen(const char* name, int flags) {
  const bool is_stand_in = std::string_view(name).starts_with(STAND_IN_FOLDER);
  if (!is_stand_in && name[0] == '/') name = "/hidden";
  return __real_dlopen(name, is_stand_in ? flags : flags | RTLD_NOLOAD);
}
// NOLINTEND(bugprone-reserved-identifier)

namespace fulmen::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

constexpr const char* kRoot12 = STAND_IN_FOLDER "/nvrtc12";
constexpr const char* kRoot13 = STAND_IN_FOLDER "/nvrtc13";
constexpr const char* kFolder12 = STAND_IN_FOLDER "/nvrtc12/lib";
constexpr const char* kFolder13 = STAND_IN_FOLDER "/nvrtc13/lib";

stand_in::State& install_driver(int version = 13000) {
  decltype(&stand_in_state) get_state = nullptr;
  gpu::find_symbol(gpu::open_library(STAND_IN_FOLDER "/driver/libcuda.so.1"), "stand_in_state",
                   get_state);
  get_state()->version = version;
  return *get_state();
}

std::string compile_and_name_nvrtc() {
  gpu::compile({"empty", "", "sm_90a"});
  return concat("NVRTC ", gpu::nvrtc().major);
}

template <class Body>
[[noreturn]] void print_outcome(const Body& body) {
  for (const char* name : {"FULMEN_NVRTC", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"})
    unsetenv(name);
  try {
    std::cerr << body();
  } catch (const Failure& failure) {
    std::cerr << "status " << failure.status() << ": " << failure.what();
  }
  std::exit(0);
}

// Matches what `body` returns in a new process, or else "status N: message".
template <class Body>
void expect_outcome(const Body& body, const testing::Matcher<const std::string&>& matcher) {
  EXPECT_EXIT(print_outcome(body), testing::ExitedWithCode(0), matcher);
}

auto IsUnavailable(const char* words) {
  return AllOf(StartsWith(concat("status ", FULMEN_UNAVAILABLE)), HasSubstr(words));
}

std::string first_gpu() { return gpu::device_properties(0).name; }

TEST(Driver, AMissingOneSaysWhatToInstall) {
  expect_outcome(first_gpu, IsUnavailable("Install NVIDIA's driver"));
}

TEST(Driver, AnOldOneSaysWhatToInstall) {
  expect_outcome(
      [] {
        install_driver(11080);
        return first_gpu();
      },
      IsUnavailable("only CUDA 11.8, but CUDA 12.0 is needed. Install"));
}

TEST(Driver, OneWithNoDeviceSaysWhereToLook) {
  expect_outcome(
      [] {
        install_driver().init_result = gpu::cu::kNoDevice;
        return first_gpu();
      },
      IsUnavailable("CUDA_VISIBLE_DEVICES"));
}

TEST(Driver, CompilingDoesNotInitialiseIt) {
  expect_outcome(
      [] {
        const stand_in::State& state = install_driver();
        gpu::add_nvrtc_folder(kFolder13);
        compile_and_name_nvrtc();
        return state.initialised ? "initialised" : "untouched";
      },
      "untouched");
}

TEST(Report, SaysWhatIsMissingWithoutFailing) {
  expect_outcome(gpu::report, AllOf(StartsWith("driver: none; "), HasSubstr("\nnvrtc: none; ")));
}

TEST(Report, ListsWhatIsThere) {
  expect_outcome(
      [] {
        install_driver(12040);
        gpu::add_nvrtc_folder(kFolder12);
        return gpu::report();
      },
      AllOf(StartsWith("driver: CUDA 12.4\n"),
            HasSubstr("gpu 1: Stand-in 1, sm_90, 114 multiprocessors\n"),
            HasSubstr(concat("nvrtc: 12.0 at ", kFolder12))));
}

TEST(Nvrtc, AMissingOneNamesThePackageThatSuitsTheDriver) {
  expect_outcome(compile_and_name_nvrtc, IsUnavailable("pip install nvidia-cuda-nvrtc or"));
  expect_outcome(
      [] {
        install_driver(12080);
        return compile_and_name_nvrtc();
      },
      IsUnavailable("pip install nvidia-cuda-nvrtc-cu12"));
}

TEST(Nvrtc, AFolderMayBeAddedAfterAFailedSearch) {
  expect_outcome(
      [] {
        gpu::report();
        gpu::add_nvrtc_folder(kFolder13);
        return compile_and_name_nvrtc();
      },
      "NVRTC 13");
}

TEST(Nvrtc, ANewFolderIsRefusedOnceItIsLoaded) {
  expect_outcome(
      [] {
        gpu::add_nvrtc_folder(kFolder13);
        gpu::nvrtc();
        gpu::add_nvrtc_folder(kFolder13);
        gpu::add_nvrtc_folder(kFolder12);
        return "accepted";
      },
      HasSubstr("nvrtc12/lib comes too late"));
}

TEST(Nvrtc, TheOverrideComesFirstAndNamesAFileOrAFolder) {
  for (const std::string& setting : {concat(kFolder12), concat(kFolder12, "/libnvrtc.so.12")}) {
    expect_outcome(
        [&] {
          gpu::open_library(concat(kFolder13, "/libnvrtc.so.13"));
          setenv("FULMEN_NVRTC", setting.c_str(), 1);
          return compile_and_name_nvrtc();
        },
        "NVRTC 12");
  }
}

TEST(Nvrtc, AWrongOverrideIsNotPassedOver) {
  const auto with_override = [](const char* setting) {
    return [=] {
      gpu::add_nvrtc_folder(kFolder13);
      setenv("FULMEN_NVRTC", setting, 1);
      return compile_and_name_nvrtc();
    };
  };
  expect_outcome(with_override(kRoot12), IsUnavailable("FULMEN_NVRTC is "));
  expect_outcome(with_override(STAND_IN_FOLDER "/driver/libcuda.so.1"),
                 IsUnavailable("has no nvrtcVersion"));
}

TEST(Nvrtc, OneThatIsLoadedComesBeforeAnAddedFolder) {
  expect_outcome(
      [] {
        gpu::open_library(concat(kFolder12, "/libnvrtc.so.12"));
        gpu::add_nvrtc_folder(kFolder13);
        return compile_and_name_nvrtc();
      },
      "NVRTC 12");
}

TEST(Nvrtc, AnAddedFolderComesBeforeConda) {
  expect_outcome(
      [] {
        gpu::add_nvrtc_folder(kFolder12);
        setenv("CONDA_PREFIX", kRoot13, 1);
        return compile_and_name_nvrtc();
      },
      "NVRTC 12");
}

TEST(Nvrtc, CondaComesBeforeTheToolkit) {
  expect_outcome(
      [] {
        setenv("CONDA_PREFIX", kRoot12, 1);
        setenv("CUDA_HOME", kRoot13, 1);
        return compile_and_name_nvrtc();
      },
      "NVRTC 12");
}

TEST(Nvrtc, OneThatTheDriverCanUseComesBeforeANewerOne) {
  expect_outcome(
      [] {
        install_driver(12080);
        gpu::add_nvrtc_folder(kFolder13);
        setenv("CUDA_HOME", kRoot12, 1);
        return compile_and_name_nvrtc();
      },
      "NVRTC 12");
}

Problem gpu_problem() {
  Problem problem = backward_problem({.dim = 64, .v_dim = 64, .dtype = FULMEN_BFLOAT16});
  problem.device = FULMEN_CUDA;
  return problem;
}

// Returns the first error in making, preparing and running a plan for a GPU that is absent.
std::string precompile(int32_t capability) {
  gpu::add_nvrtc_folder(kFolder13);
  const Problem problem = gpu_problem();
  const fulmen_arguments arguments = Arguments();
  fulmen_plan* plan = nullptr;
  const bool ran = fulmen_plan_create_for(&problem, capability, &plan) == FULMEN_OK &&
                   fulmen_plan_prepare(plan) == FULMEN_OK &&
                   fulmen_plan_run(plan, &arguments) == FULMEN_OK;
  fulmen_plan_destroy(plan);
  return ran ? "" : fulmen_last_error();
}

TEST(Precompile, NeedsNoDriverAndLeavesADeviceNothingToCompile) {
  expect_outcome(
      [] {
        const ScratchCache cache;
        const std::string refusal = precompile(90);
        const size_t compiled = cache.files().size();
        const stand_in::State& driver = install_driver();
        Plan(gpu_problem()).prepare();
        return concat(refusal, " Loaded ", driver.modules_loaded > 0, ", compiled ",
                      cache.files().size() - compiled);
      },
      testing::EndsWith("so it cannot run. Loaded 1, compiled 0"));
}

TEST(Precompile, SaysWhenTheCacheCannotBeWritten) {
  const ScopedVariable folder("FULMEN_CACHE_DIR", "/dev/null/kernels");
  expect_outcome([] { return precompile(80); }, HasSubstr("cannot be written to the kernel cache"));
}

}  // namespace
}  // namespace fulmen::test
