#include "gpu/compiler.hpp"

#include <optional>
#include <utility>

#include "gpu/cache.hpp"
#include "gpu/nvrtc.hpp"
#include "gpu/sha256.hpp"
#include "gpu/sources.hpp"
#include "problem/error.hpp"

namespace fulmen::gpu {
namespace {

std::vector<std::string> options_for(const Program& program, const Nvrtc& compiler) {
  std::vector<std::string> options{"-arch=" + program.arch, "-std=c++20", "-default-device",
                                   "--ptxas-options=-v"};
  // From 12.9 NVRTC keeps a cache of its own, for which it initialises the driver.
  if (std::pair(compiler.major, compiler.minor) >= std::pair(12, 9)) {
    options.emplace_back("-no-cache");
  }
  return options;
}

class Compilation {
 public:
  explicit Compilation(const Program& program) : program_(program) {
    std::vector<const char*> paths;
    std::vector<const char*> texts;
    for (const SourceFile& file : embedded_sources()) {
      paths.push_back(file.path);
      texts.push_back(file.text);
    }
    check(nvrtc_.nvrtcCreateProgram(&handle_, program.source.c_str(), "program.cu",
                                    static_cast<int>(paths.size()), texts.data(), paths.data()));
  }
  Compilation(const Compilation&) = delete;
  Compilation& operator=(const Compilation&) = delete;
  ~Compilation() { nvrtc_.nvrtcDestroyProgram(&handle_); }

  Compiled run() const {
    const std::vector<std::string> options = options_for(program_, nvrtc_);
    std::vector<const char*> pointers;
    pointers.reserve(options.size());
    for (const std::string& option : options) pointers.push_back(option.c_str());
    const cu::Result result =
        nvrtc_.nvrtcCompileProgram(handle_, static_cast<int>(pointers.size()), pointers.data());
    std::string text = log();
    if (result == cu::kNvrtcInvalidOption && text.find("arch") != std::string::npos) {
      fail(FULMEN_UNAVAILABLE, "NVRTC ", nvrtc_.major, ".", nvrtc_.minor, " (", nvrtc_.path,
           ") does not know this GPU's architecture, ", program_.arch,
           ". Install a newer NVRTC, and name it in FULMEN_NVRTC if it is not found.");
    }
    check(result, text);
    return {cubin(), std::move(text)};
  }

 private:
  void check(cu::Result result, const std::string& log = "") const {
    if (result == cu::kSuccess) return;
    fail(result == cu::kNvrtcOutOfMemory ? FULMEN_OUT_OF_MEMORY : FULMEN_DEVICE_ERROR, "NVRTC ",
         nvrtc_.major, ".", nvrtc_.minor, " (", nvrtc_.path, ") failed to compile ", program_.name,
         " for ", program_.arch, ": ", nvrtc_.nvrtcGetErrorString(result), ".",
         log.empty() ? "" : "\n", log);
  }

  std::string log() const {
    size_t bytes = 0;
    check(nvrtc_.nvrtcGetProgramLogSize(handle_, &bytes));
    std::vector<char> text(bytes + 1);
    check(nvrtc_.nvrtcGetProgramLog(handle_, text.data()));
    return text.data();
  }

  std::vector<char> cubin() const {
    size_t bytes = 0;
    check(nvrtc_.nvrtcGetCUBINSize(handle_, &bytes));
    std::vector<char> image(bytes);
    check(nvrtc_.nvrtcGetCUBIN(handle_, image.data()));
    return image;
  }

  const Nvrtc& nvrtc_ = nvrtc();
  const Program& program_;
  cu::Handle handle_ = nullptr;
};

// Covers everything that the cubin depends on. No part holds a null, so they cannot run together.
std::string cache_key(const Program& program) {
  std::string inputs =
      concat(nvrtc().build, '\0', embedded_sources_digest(), '\0', program.source, '\0');
  for (const std::string& option : options_for(program, nvrtc())) inputs += option + '\0';
  return concat(program.name, "-", sha256(inputs));
}

}  // namespace

Compiled compile(const Program& program) { return Compilation(program).run(); }

std::vector<char> cached_cubin(const Program& program) {
  const DiskCache cache = DiskCache::from_environment();
  const std::string key = cache_key(program);
  if (std::optional<std::vector<char>> stored = cache.load(key)) return *std::move(stored);
  std::vector<char> cubin = compile(program).cubin;
  cache.store(key, cubin);
  return cubin;
}

void store_cubin(const Program& program) {
  const DiskCache cache = DiskCache::from_environment();
  const std::string key = cache_key(program);
  if (cache.load(key) || cache.store(key, compile(program).cubin)) return;
  fail(FULMEN_UNAVAILABLE, program.name,
       " cannot be written to the kernel cache: ", cache.describe(), ".");
}

}  // namespace fulmen::gpu
