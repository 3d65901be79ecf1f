// The conformance suite's command line.
#include <malloc.h>
#include <sched.h>

#include <algorithm>
#include <iostream>
#include <numeric>

#include "conformance/gpu.hpp"
#include "conformance/options.hpp"
#include "conformance/suite.hpp"
#include "gpu/device.hpp"
#include "gpu/system.hpp"
#include "problem/error.hpp"

namespace fulmen::conformance {
namespace {

constexpr const char* kUsage = R"(usage: conformance [NAME=VALUE...]
  backend=cpu       cpu for every instruction set, or one that FULMEN_CPU_ISA takes;
                    gpu for every family that the device runs, or hopper, portable or decode;
                    mixed, which gpu includes, leaves batches of prefill and decoding to the library
  device=0          the CUDA device
  first=0           the first problem's seed
  problems=N        for each back end
  variants=N,N,...  draw only from these, so that fewer kernels are compiled
  skip=N,N,...      leave out the problems of these variants
  sizes=NAME        cpu, emulator or gpu: how large a problem may be; by default what runs it
  jobs=N            threads; by default one for each core
  time_limit=N      seconds for one step of one problem; 30 on a real GPU, and otherwise 300
  verbose=0         1 lists every problem and kernel
  list=0            1 only prints the back ends that would run
)";

int count_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

Backend backend_of(const std::string& name) {
  constexpr std::array kFamilies{"hopper", "portable", "decode", "mixed"};
  const auto* found = std::ranges::find(kFamilies, name);
  return found == kFamilies.end() ? Backend::kCpu
                                  : static_cast<Backend>(1 + (found - kFamilies.begin()));
}

std::vector<std::string> backends_named(const std::string& name, int device) {
  if (name == "cpu") return instruction_sets();
  if (name == "gpu") {
    if (gpu::device_properties(device).major == 9) return {"hopper", "portable", "decode", "mixed"};
    return {"portable", "decode", "mixed"};
  }
  if (backend_of(name) == Backend::kCpu && std::ranges::count(instruction_sets(), name) == 0) {
    throw std::invalid_argument("this machine has no back end " + name);
  }
  return {name};
}

Sizes read_sizes(Options& options, Sizes otherwise) {
  const std::optional<std::string> name = options.one<std::string>("sizes");
  if (!name) return otherwise;
  const auto* found = std::ranges::find(kSizesNames, *name);
  if (found == kSizesNames.end()) throw std::invalid_argument("sizes cannot be " + *name);
  return static_cast<Sizes>(found - kSizesNames.begin());
}

std::vector<int> read_variants(Options& options, Backend backend) {
  std::vector<int> all(count_variants(backend));
  std::iota(all.begin(), all.end(), 0);
  const std::vector<int> chosen = options.list<int>("variants");
  if (std::ranges::any_of(chosen,
                          [&](int variant) { return variant < 0 || variant > all.back(); })) {
    throw std::invalid_argument(concat("variants run from 0 to ", all.back()));
  }
  return chosen.empty() ? all : chosen;
}

// With the emulator's settings, which decide the order of events.
std::string command_of(const char* program, bool emulated) {
  if (!emulated) return program;
  std::string command;
  for (const char* name : {"FULMEN_EMULATOR_SEED", "FULMEN_EMULATOR_DEVICES"}) {
    if (!gpu::environment(name).empty()) command += concat(name, "=", gpu::environment(name), " ");
  }
  return concat(command, gpu::environment("FULMEN_EMULATOR_COMMAND"), " ", program);
}

Suite read_suite(Options options, const std::string& name, int device, const char* program) {
  const Backend backend = backend_of(name);
  const Sizes machine = backend == Backend::kCpu ? Sizes::kCpu
                        : is_emulated(device)    ? Sizes::kEmulator
                                                 : Sizes::kGpu;
  const Sizes sizes = read_sizes(options, machine);
  Suite suite{.name = name,
              .backend = backend,
              .device = device,
              .sizes = sizes,
              .variants = read_variants(options, backend),
              .skipped = options.list<int>("skip"),
              .first = options.count("first", 0),
              .problems = options.count("problems", default_problems(backend)),
              .jobs = options.count("jobs", count_cores()),
              .time_limit = std::chrono::seconds(
                  options.count("time_limit", machine == Sizes::kGpu ? 30 : 300)),
              .verbose = options.one<bool>("verbose").value_or(false),
              .command = command_of(program, machine == Sizes::kEmulator)};
  options.finish();
  if (suite.problems < 1 || suite.problems > std::numeric_limits<int>::max() / 2 - suite.first) {
    throw std::invalid_argument("problems must be at least 1, and first + problems below 2^30");
  }
  if (suite.jobs < 1 || suite.jobs > 1024) throw std::invalid_argument("jobs runs from 1 to 1024");
  return suite;
}

bool run_all(Options options, const char* program) {
  const int device = options.count("device", 0);
  const bool only_list = options.one<bool>("list").value_or(false);
  bool passed = true;
  for (const std::string& name :
       backends_named(options.one<std::string>("backend").value_or("cpu"), device)) {
    const Suite suite = read_suite(options, name, device, program);
    if (only_list) {
      std::cout << name << "\n";
    } else if (!run(suite)) {
      passed = false;
    }
  }
  return passed;
}

}  // namespace
}  // namespace fulmen::conformance

int main(int count, char** words) try {
  // Mapping and unmapping each tensor would have the threads queue in the kernel.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
  mallopt(M_TOP_PAD, 16 << 20);
  return fulmen::conformance::run_all({count, words}, words[0]) ? 0 : 1;
} catch (const std::invalid_argument& error) {
  std::cerr << error.what() << "\n" << fulmen::conformance::kUsage;
  return 2;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
