#include "gpu/nvrtc.hpp"

#include <algorithm>
#include <filesystem>
#include <mutex>
#include <optional>
#include <vector>

#include "gpu/driver.hpp"
#include "gpu/system.hpp"
#include "problem/error.hpp"

namespace fulmen::gpu {
namespace {

namespace fs = std::filesystem;

struct State {
  std::mutex mutex;
  std::vector<std::string> folders;
  std::optional<Nvrtc> loaded;
};

State& state() {
  static auto* const instance = new State;
  return *instance;
}

std::string soname(int major) { return concat("libnvrtc.so.", major); }

Nvrtc resolve(void* library, const std::string& name) {
  Nvrtc found;
  const auto require = [&](const char* symbol, auto& function) {
    if (!find_symbol(library, symbol, function)) {
      fail(FULMEN_UNAVAILABLE, name, " has no ", symbol, ", so it is not NVRTC 12 or 13.");
    }
  };
#define FULMEN_REQUIRE(symbol, ...) require(#symbol, found.symbol);
  FULMEN_NVRTC_FUNCTIONS(FULMEN_REQUIRE)
#undef FULMEN_REQUIRE
  require("nvrtcGetErrorString", found.nvrtcGetErrorString);
  found.nvrtcVersion(&found.major, &found.minor);
  if (found.major < 12) {
    fail(FULMEN_UNAVAILABLE, name, " is NVRTC ", found.major, ".", found.minor,
         ", but 12.0 or later is needed.");
  }

  Dl_info info{};
  const bool is_located = dladdr(reinterpret_cast<void*>(found.nvrtcVersion), &info) != 0;
  found.path = is_located ? info.dli_fname : name;
  std::error_code ignored;
  found.build = concat(found.major, ".", found.minor, "-", fs::file_size(found.path, ignored));

  // NVRTC opens its builtins by bare name when it first compiles. Outside the loader's path that
  // works only if they are loaded already.
  const std::string builtins = concat("libnvrtc-builtins.so.", found.major, ".", found.minor);
  if (open_library(fs::path(found.path).replace_filename(builtins)) == nullptr) {
    open_library(fs::canonical(found.path, ignored).replace_filename(builtins));
  }
  return found;
}

// A driver cannot load the output of a later major release than its own, so that comes last.
std::vector<std::vector<int>> majors_by_preference() {
  if (driver_version() / 1000 == 12) return {{12}, {13}};
  return {{13, 12}};
}

// `setting` names the library or its folder.
Nvrtc load_override(const std::string& setting) {
  std::error_code ignored;
  fs::path path = fs::absolute(setting, ignored);
  if (fs::is_directory(path, ignored)) {
    const bool has_12 = fs::exists(path / soname(12), ignored);
    const bool can_use_13 = fs::exists(path / soname(13), ignored) && driver_version() / 1000 != 12;
    path /= soname(has_12 && !can_use_13 ? 12 : 13);
  }
  void* library = open_library(path);
  if (library == nullptr) {
    fail(FULMEN_UNAVAILABLE, "FULMEN_NVRTC is ", setting,
         ", but NVRTC cannot be loaded from there (", loader_error(),
         "). Set it to libnvrtc.so.12 or libnvrtc.so.13, or unset it.");
  }
  return resolve(library, path);
}

struct Place {
  fs::path folder;  // Empty for the loader's own search.
  int flags = 0;
};

std::vector<Place> places(const std::vector<std::string>& added) {
  std::vector<Place> all{{"", RTLD_NOLOAD}};
  const auto add_below = [&](const std::string& root, const char* folder) {
    if (!root.empty()) all.push_back({fs::path(root) / folder});
  };
  for (const std::string& folder : added) all.push_back({folder});
  add_below(environment("CONDA_PREFIX"), "lib");
  all.push_back({""});
  for (const std::string& toolkit :
       {environment("CUDA_HOME"), environment("CUDA_PATH"), std::string("/usr/local/cuda")}) {
    add_below(toolkit, "lib64");
    add_below(toolkit, "lib");
  }
  return all;
}

Nvrtc search(const std::vector<std::string>& added) {
  const std::vector<Place> all = places(added);
  for (const std::vector<int>& majors : majors_by_preference()) {
    for (const Place& place : all) {
      for (const int major : majors) {
        const std::string name = place.folder / soname(major);
        if (void* library = open_library(name, place.flags)) return resolve(library, name);
      }
    }
  }
  std::string searched = "the loader's path";
  for (const Place& place : all) {
    if (!place.folder.empty()) searched += ", " + place.folder.string();
  }
  fail(FULMEN_UNAVAILABLE,
       "NVRTC, which compiles the GPU kernels, was not found. Install it with pip install ",
       driver_version() / 1000 == 12 ? "nvidia-cuda-nvrtc-cu12" : "nvidia-cuda-nvrtc",
       " or with the CUDA toolkit, or set FULMEN_NVRTC to the path of libnvrtc.so.12 or "
       "libnvrtc.so.13. Searched: ",
       searched, ".");
}

}  // namespace

const Nvrtc& nvrtc() {
  State& s = state();
  const std::lock_guard lock(s.mutex);
  if (s.loaded) return *s.loaded;
  const std::string setting = environment("FULMEN_NVRTC");
  return s.loaded.emplace(setting.empty() ? search(s.folders) : load_override(setting));
}

void add_nvrtc_folder(const std::string& folder) {
  if (folder.empty()) fail(FULMEN_INVALID_ARGUMENT, "folder is empty.");
  const std::string path = fs::absolute(folder);
  State& s = state();
  const std::lock_guard lock(s.mutex);
  if (std::ranges::find(s.folders, path) != s.folders.end()) return;
  if (s.loaded) {
    fail(FULMEN_INVALID_ARGUMENT, "the folder ", folder,
         " comes too late: NVRTC is already loaded from ", s.loaded->path, ".");
  }
  s.folders.push_back(path);
}

}  // namespace fulmen::gpu
