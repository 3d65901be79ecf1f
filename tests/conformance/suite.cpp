#include "conformance/suite.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <iostream>
#include <map>
#include <mutex>
#include <stdexcept>
#include <thread>

#include "conformance/check.hpp"
#include "conformance/gpu.hpp"
#include "fulmen/fulmen.hpp"
#include "gpu/driver.hpp"
#include "problem/error.hpp"

namespace fulmen::conformance {
namespace {

using Clock = std::chrono::steady_clock;

// Of each variant, so that one broken kernel does not hide the others.
constexpr int kFailuresShown = 2;
constexpr auto kProgressPeriod = std::chrono::seconds(5);

class Runner {
 public:
  explicit Runner(const Suite& suite) : suite_(suite) {}

  bool run() {
    {
      std::vector<std::jthread> workers(suite_.jobs);
      for (std::jthread& worker : workers) worker = std::jthread([this] { work(); });
      while (working_ > 0) {
        std::this_thread::sleep_for(std::chrono::milliseconds(50));
        exit_if_hung();
        print_progress();
      }
    }
    summarise();
    return passed_ > 0 && passed_ + skipped_ == suite_.problems;
  }

 private:
  struct Step {
    bool is_running() const { return name.starts_with("running"); }

    std::string name;
    Clock::time_point start;
  };

  bool is_gpu() const { return suite_.backend != Backend::kCpu; }

  int variant_of(int number) const { return suite_.variants[number % suite_.variants.size()]; }

  Case case_of(int number) const {
    return draw_case(suite_.backend, suite_.sizes, variant_of(number), number);
  }

  void work() {
    for (int i = next_++; i < suite_.problems && !is_device_lost_; i = next_++) {
      const int number = suite_.first + i;
      if (std::ranges::count(suite_.skipped, variant_of(number)) > 0) {
        ++skipped_;
        continue;
      }
      std::string fault;
      try {
        check(number);
      } catch (const std::exception& error) {
        fault = error.what();
      }
      finish(number, fault);
    }
    --working_;
  }

  void finish(int number, const std::string& fault) {
    const std::lock_guard lock(mutex_);
    if (fault.empty()) {
      ++passed_;
      if (suite_.verbose) std::cout << number << " passed: " << case_of(number) << std::endl;
    } else if (is_device_lost_ && !steps_[number].is_running()) {
      return;  // Another problem's fault ended this one, which stays unfinished.
    } else {
      report(number, fault);
      if (is_device_lost_) fatal_.push_back(variant_of(number));
    }
    steps_.erase(number);
  }

  void begin(int number, const std::string& step) {
    const std::lock_guard lock(mutex_);
    steps_[number] = {step, Clock::now()};
  }

  // Throws at the first fault.
  void check(int number) {
    begin(number, "drawing");
    const Case c = case_of(number);
    const auto run_pass = [&](Attention& attention, fulmen_pass pass) {
      if (is_gpu()) return run_gpu_pass(number, attention, pass);
      begin(number, pass == FULMEN_FORWARD ? "the forward pass" : "the backward pass");
      return run_on_cpu(attention, pass);
    };
    const std::vector<std::string> kernels =
        check_case(c, is_gpu(), run_pass, [&](const char* step) { begin(number, step); });

    const std::lock_guard lock(mutex_);
    for (const std::string& kernel : kernels) ++kernels_[kernel];
  }

  // Kernels compile on all threads, but run one problem at a time, so a fault has one owner.
  std::string run_gpu_pass(int number, Attention& attention, fulmen_pass pass) {
    const Plan plan(gpu_problem(attention, pass, suite_.device));
    const fulmen_plan_info info = plan.describe();
    require(info.backend == suite_.name || suite_.backend == Backend::kMixed,
            concat("the plan chose ", info.backend));
    begin(number, concat("compiling ", info.kernel));
    plan.prepare();

    begin(number, "copying to the device, or waiting for it");
    run_on_gpu(attention, pass, suite_.device, [&](const std::function<void()>& kernels) {
      const std::lock_guard lock(device_mutex_);
      require(!is_device_lost_, "an earlier problem has spoilt the CUDA context");
      begin(number, concat("running ", info.kernel));
      try {
        kernels();
      } catch (const std::exception&) {
        is_device_lost_ = gpu::driver().cuStreamSynchronize(nullptr) != gpu::cu::kSuccess;
        throw;
      }
      begin(number, concat("copying the results of ", info.kernel));
    });
    return info.kernel;
  }

  // The next three need mutex_.
  void report(int number, const std::string& fault) {
    ++failed_;
    const bool is_new = ++failures_[variant_of(number)] <= kFailuresShown;
    if (!is_new && !suite_.verbose && !is_device_lost_) return;
    std::cout << "FAILED in " << steps_[number].name << ": " << fault << "\n  " << case_of(number)
              << "\n  " << suite_.command << " backend=" << suite_.name
              << (is_gpu() ? concat(" device=", suite_.device) : "")
              << " sizes=" << kSizesNames.at(static_cast<size_t>(suite_.sizes))
              << " variants=" << variant_of(number) << " first=" << number << " problems=1"
              << std::endl;
  }

  void summarise() const {
    if (suite_.verbose) {
      for (const auto& [kernel, count] : kernels_) std::cout << count << " on " << kernel << "\n";
    }
    const auto seconds = std::chrono::round<std::chrono::seconds>(Clock::now() - start_).count();
    std::cout << suite_.name << ": " << passed_ << " of " << suite_.problems << " problems passed"
              << (is_gpu() ? concat(" on ", kernels_.size(), " kernel variants") : "") << ", "
              << failed_ << " failed"
              << (skipped_ > 0 ? concat(", ", skipped_.load(), " skipped") : "") << ", in "
              << seconds << " s" << std::endl;
    for (const auto& [variant, count] : failures_) {
      std::cout << "  variant " << variant << ": " << count << " failed" << std::endl;
    }
    if (!fatal_.empty()) print_the_rest();
  }

  // The options for a new process, which has a new CUDA context. scripts/test-gpu reads them.
  void print_the_rest() const {
    const int next = steps_.empty() ? suite_.first + next_ : steps_.begin()->first;
    const int left = suite_.first + suite_.problems - next;
    if (left <= 0) return;
    std::cout << "To go on: first=" << next << " problems=" << left << " skip=";
    for (const int variant : suite_.skipped) std::cout << variant << ",";
    for (size_t n = 0; n < fatal_.size(); ++n) std::cout << (n == 0 ? "" : ",") << fatal_[n];
    std::cout << std::endl;
  }

  void print_progress() {
    if (Clock::now() - last_progress_ < kProgressPeriod) return;
    last_progress_ = Clock::now();
    const std::lock_guard lock(mutex_);
    std::cout << suite_.name << ": " << passed_ << " passed and " << failed_ << " failed so far"
              << std::endl;
  }

  // A kernel that hangs also stops the threads that load or copy, so whatever runs is blamed.
  void exit_if_hung() {
    const std::lock_guard lock(mutex_);
    const auto is_late = [&](const auto& entry) {
      return Clock::now() - entry.second.start > suite_.time_limit;
    };
    if (std::ranges::none_of(steps_, is_late)) return;
    const auto is_running = [](const auto& entry) { return entry.second.is_running(); };
    const bool any_runs = std::ranges::any_of(steps_, is_running);
    for (const auto& entry : steps_) {
      if (!(any_runs ? is_running(entry) : is_late(entry))) continue;
      is_device_lost_ = true;
      fatal_.push_back(variant_of(entry.first));
      report(entry.first,
             concat("it hangs, or holds up a problem for over ", suite_.time_limit.count(), " s"));
    }
    summarise();
    std::_Exit(EXIT_FAILURE);
  }

  const Suite& suite_;
  const Clock::time_point start_ = Clock::now();
  Clock::time_point last_progress_ = start_;
  std::atomic<int> next_ = 0;
  std::atomic<int> skipped_ = 0;
  std::atomic<int> working_ = suite_.jobs;
  std::atomic<bool> is_device_lost_ = false;
  std::mutex device_mutex_;

  std::mutex mutex_;  // Guards the rest, and the output.
  std::map<int, Step> steps_;
  std::map<std::string, int> kernels_;
  std::map<int, int> failures_;  // By variant.
  std::vector<int> fatal_;       // The variants that spoilt the context.
  int passed_ = 0;
  int failed_ = 0;
};

}  // namespace

bool run(const Suite& suite) {
  const bool is_cpu = suite.backend == Backend::kCpu;
  setenv(is_cpu ? "FULMEN_CPU_ISA" : "FULMEN_GPU_KERNELS",
         suite.backend == Backend::kMixed ? "" : suite.name.c_str(), 1);
  return Runner(suite).run();
}

}  // namespace fulmen::conformance
