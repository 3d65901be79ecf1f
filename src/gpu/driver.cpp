#include "gpu/driver.hpp"

#include "gpu/system.hpp"
#include "problem/error.hpp"

namespace fulmen::gpu {
namespace {

constexpr const char* kLibrary = "libcuda.so.1";
constexpr int kOldestVersion = 12000;
constexpr const char* kAdvice = "Install NVIDIA's driver, release 525 or later";

std::string describe(const cu::DriverFunctions& functions, cu::Result result) {
  const char* name = nullptr;
  const char* text = nullptr;
  functions.cuGetErrorName(result, &name);
  functions.cuGetErrorString(result, &text);
  if (name == nullptr || text == nullptr) return concat("error ", result);
  return concat(text, " (", name, ")");
}

int version_of(void* library) {
  decltype(cu::DriverFunctions::cuDriverGetVersion) get_version = nullptr;
  int version = 0;
  if (find_symbol(library, "cuDriverGetVersion", get_version)) get_version(&version);
  return version;
}

const char* advice_after_init(cu::Result result) {
  switch (result) {
    case cu::kNoDevice:
      return "Check nvidia-smi and CUDA_VISIBLE_DEVICES.";
    case cu::kNotInitialized:
      return "A forked child cannot use CUDA once its parent has; start it with spawn instead.";
    default:
      return "Check that nvidia-smi runs, and reinstall NVIDIA's driver if it does not.";
  }
}

cu::DriverFunctions load() {
  void* library = open_library(kLibrary);
  if (library == nullptr) {
    fail(FULMEN_UNAVAILABLE, "the CUDA driver was not found (", loader_error(), "). ", kAdvice,
         "; in a container, pass the GPU in, as with docker run --gpus all.");
  }
  if (const int version = version_of(library); version != 0 && version < kOldestVersion) {
    fail(FULMEN_UNAVAILABLE, "the driver supports only CUDA ", format_driver_version(version),
         ", but CUDA 12.0 is needed. ", kAdvice, ".");
  }

  cu::DriverFunctions functions;
  const auto require = [&](const char* name, auto& function) {
    if (!find_symbol(library, name, function)) {
      fail(FULMEN_UNAVAILABLE, kLibrary, " has no ", name, ". ", kAdvice, ".");
    }
  };
#define FULMEN_REQUIRE(symbol, ...) require(#symbol, functions.symbol);
#define FULMEN_ACCEPT(symbol, ...) find_symbol(library, #symbol, functions.symbol);
  FULMEN_DRIVER_FUNCTIONS(FULMEN_REQUIRE)
  FULMEN_OPTIONAL_DRIVER_FUNCTIONS(FULMEN_ACCEPT)
#undef FULMEN_REQUIRE
#undef FULMEN_ACCEPT

  if (const cu::Result result = functions.cuInit(0); result != cu::kSuccess) {
    fail(FULMEN_UNAVAILABLE, "the CUDA driver failed to start: ", describe(functions, result), ". ",
         advice_after_init(result));
  }
  return functions;
}

}  // namespace

const cu::DriverFunctions& driver() {
  static const cu::DriverFunctions functions = load();
  return functions;
}

int driver_version() {
  void* library = open_library(kLibrary);
  return library == nullptr ? 0 : version_of(library);
}

std::string format_driver_version(int version) {
  return concat(version / 1000, ".", version % 1000 / 10);
}

void fail_in_driver(cu::Result result, const std::string& action) {
  fail(result == cu::kOutOfMemory ? FULMEN_OUT_OF_MEMORY : FULMEN_DEVICE_ERROR,
       "the CUDA driver failed to ", action, ": ", describe(driver(), result), ".");
}

}  // namespace fulmen::gpu
