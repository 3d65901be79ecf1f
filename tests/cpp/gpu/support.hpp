// What the tests of the GPU runtime share.
#pragma once

#include <gmock/gmock.h>

#include <cstdlib>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "gpu/compiler.hpp"
#include "problem/error.hpp"

namespace fulmen::test {

// Sets an environment variable, or unsets it, until the end of the scope.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::optional<std::string>& value) : name_(name) {
    if (const char* before = std::getenv(name)) before_ = before;
    set(value);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { set(before_); }

 private:
  void set(const std::optional<std::string>& value) const {
    value ? setenv(name_, value->c_str(), 1) : unsetenv(name_);
  }

  const char* name_;
  std::optional<std::string> before_;
};

// An empty folder that is the kernel cache until the end of the scope.
class ScratchCache {
 public:
  ScratchCache() = default;
  ScratchCache(const ScratchCache&) = delete;
  ScratchCache& operator=(const ScratchCache&) = delete;
  ~ScratchCache() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }

  std::vector<std::filesystem::path> files() const {
    return {std::filesystem::directory_iterator(path_), std::filesystem::directory_iterator()};
  }

 private:
  static std::filesystem::path create() {
    std::string pattern = std::filesystem::temp_directory_path() / "fulmen-test-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot create " + pattern);
    return pattern;
  }

  std::filesystem::path path_ = create();
  ScopedVariable variable_{"FULMEN_CACHE_DIR", path_.string()};
};

// Has the kernels `first` and `second`, and a source of its own for each test and `variant`.
inline gpu::Program small_program(int variant = 0) {
  return {"small",
          concat("// ", testing::UnitTest::GetInstance()->current_test_info()->name(), "\n",
                 "constexpr int kVariant = ", variant, R"(;
#include "common/base.h"
extern "C" __global__ void first(int* x) { *x = fulmen::ceil_div(*x, kVariant + 2); }
extern "C" __global__ void second(int* x) { *x = kVariant; }
)"),
          "sm_90a"};
}

// Matches a function that throws a Failure with this status and these words in its message.
inline auto Fails(fulmen_status status, const std::string& words) {
  return testing::Throws<Failure>(
      testing::AllOf(testing::Property(&Failure::status, status),
                     testing::Property(&Failure::what, testing::HasSubstr(words))));
}

}  // namespace fulmen::test
