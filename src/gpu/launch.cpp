// Loads kernels, describes their tensors and launches them.
#include <map>
#include <mutex>
#include <tuple>
#include <utility>
#include <vector>

#include "gpu/device.hpp"
#include "gpu/driver.hpp"
#include "gpu/nvrtc.hpp"
#include "problem/error.hpp"

namespace fulmen::gpu {
namespace {

// One program on every device. Its own lock lets other programs compile meanwhile.
class LoadedProgram {
 public:
  cu::Handle function(int32_t ordinal, const Program& program, const char* entry,
                      uint32_t shared_bytes) {
    const std::lock_guard lock(mutex_);
    if (is_absent(ordinal)) {
      store_cubin(program);
      return nullptr;
    }
    Function& function = functions_[{ordinal, entry}];
    if (function.handle != nullptr && shared_bytes <= function.shared_bytes) return function.handle;

    if (cubin_.empty()) cubin_ = cached_cubin(program);
    const OutsideCapture outside;
    const auto check_load = [&](cu::Result result) {
      if (result != cu::kSuccess) fail_to_load(result, program, entry);
    };
    if (!modules_.contains(ordinal)) {
      cu::Handle loaded = nullptr;
      check_load(driver().cuModuleLoadData(&loaded, cubin_.data()));
      modules_[ordinal] = loaded;
    }
    cu::Handle handle = nullptr;
    check_load(driver().cuModuleGetFunction(&handle, modules_[ordinal], entry));
    // Lazy loading may otherwise finish in the first launch, and synchronise there. Drivers without
    // cuFuncLoad always finish it in cuModuleGetFunction.
    if (driver().cuFuncLoad != nullptr) check_load(driver().cuFuncLoad(handle));
    check_load(driver().cuFuncSetAttribute(handle, cu::kFunctionDynamicSharedBytes,
                                           static_cast<int>(shared_bytes)));
    function = {handle, shared_bytes};
    return handle;
  }

 private:
  struct Function {
    cu::Handle handle = nullptr;
    uint32_t shared_bytes = 0;
  };

  [[noreturn]] static void fail_to_load(cu::Result result, const Program& program,
                                        const char* entry) {
    const int version = driver_version();
    if (nvrtc().major > version / 1000) {
      fail(FULMEN_UNAVAILABLE, "the driver supports CUDA ", format_driver_version(version),
           ", and cannot load the output of NVRTC ", nvrtc().major, " (", nvrtc().path,
           "). Install a newer driver, or NVRTC 12 with: pip install nvidia-cuda-nvrtc-cu12");
    }
    fail_in_driver(result, concat("load the kernel ", entry, " of ", program.name));
  }

  std::mutex mutex_;
  std::vector<char> cubin_;
  std::map<int32_t, cu::Handle> modules_;
  std::map<std::pair<int32_t, std::string>, Function> functions_;
};

LoadedProgram& loaded_program(const Program& program) {
  struct Registry {
    std::mutex mutex;
    std::map<std::tuple<std::string, std::string>, LoadedProgram, std::less<>> programs;
  };
  static auto* const registry = new Registry;
  const std::lock_guard lock(registry->mutex);
  const auto key = std::tie(program.source, program.arch);
  const auto found = registry->programs.find(key);
  return found != registry->programs.end() ? found->second : registry->programs[key];
}

std::string describe(const TensorMapShape& shape) {
  std::string text = concat("describe to TMA the tensor at ", shape.data, " with");
  for (uint32_t axis = 0; axis < shape.rank && axis < shape.extents.size(); ++axis) {
    text += concat(axis == 0 ? " " : "; ", "extent ", shape.extents[axis], ", stride ",
                   axis == 0 ? 2 : shape.stride_bytes[axis - 1], " bytes, box ", shape.box[axis]);
  }
  return text;
}

}  // namespace

Kernel load_kernel(const DeviceScope& scope, const Program& program, const char* entry,
                   uint32_t threads, uint32_t shared_bytes) {
  return {loaded_program(program).function(scope.ordinal(), program, entry, shared_bytes), threads,
          shared_bytes};
}

void launch(const Kernel& kernel, uint32_t blocks, void* stream, const void* parameters,
            Start start) {
  if (blocks == 0) return;
  std::array<cu::LaunchAttribute, 2> attributes;
  unsigned count = 0;
  if (start == Start::kEarly) attributes[count++] = {cu::kLaunchProgrammaticSerialization, {1}};
  if (kernel.cluster_blocks > 1) {
    attributes[count++] = {cu::kLaunchClusterDimension,
                           {static_cast<int>(kernel.cluster_blocks), 1, 1}};
  }
  const cu::LaunchConfig config{.grid = {blocks, 1, 1},
                                .block = {kernel.threads, 1, 1},
                                .shared_bytes = kernel.shared_bytes,
                                .stream = stream,
                                .attributes = attributes.data(),
                                .attribute_count = count};
  void* argument = const_cast<void*>(parameters);
  check(driver().cuLaunchKernelEx(&config, kernel.function, &argument, nullptr), "launch a kernel");
}

TensorMap encode_tensor_map(const TensorMapShape& shape) {
  static constexpr std::array<uint32_t, 5> kEveryElement{1, 1, 1, 1, 1};
  // CUDA 13's header aligns the type to 128 bytes, though its manual asks for 64.
  alignas(128) TensorMap map;
  const cu::Result result = driver().cuTensorMapEncodeTiled(
      &map, cu::kTensorMapUint16, shape.rank, const_cast<void*>(shape.data), shape.extents.data(),
      shape.stride_bytes.data(), shape.box.data(), kEveryElement.data(), cu::kTensorMapNoInterleave,
      cu::kTensorMapSwizzle128, cu::kTensorMapPromote128, cu::kTensorMapFillZero);
  if (result != cu::kSuccess) fail_in_driver(result, describe(shape));
  return map;
}

}  // namespace fulmen::gpu
