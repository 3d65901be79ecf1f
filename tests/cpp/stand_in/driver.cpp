#include "stand_in/driver.hpp"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "stand_in/device.hpp"

namespace fulmen::gpu::cu {
namespace {

using stand_in::Graph;
using stand_in::kNoContext;
using stand_in::Stream;
using stand_in::UserObject;

constexpr Result kInvalidValue = 1;
constexpr Result kInvalidImage = 200;
constexpr Result kInvalidContext = 201;
constexpr Result kInvalidHandle = 400;
constexpr Result kNotFound = 500;
constexpr Result kLaunchFailed = 719;
constexpr Result kCaptureUnsupported = 900;
constexpr Enum kCaptureInvalidated = 2;

struct Function {
  const void* kernel = nullptr;
  int device = kNoContext;
  bool loaded = false;
  int shared_bytes = 48 * 1024;
};

struct Module {
  int device;
  void* code;
  std::map<std::string, Function> functions;
};

// Takes effect only when its stream is synchronised.
struct Fill {
  Handle stream;
  uint32_t* words;
  size_t count;
  unsigned value;
};

std::mutex mutex;
stand_in::State state;
std::map<int, int> contexts;  // A context handle points to its device's ordinal.
std::list<Module> modules;
std::vector<Fill> pending_fills;
thread_local std::vector<Handle> context_stack;
thread_local Enum capture_mode = 0;
thread_local std::map<Result, std::string> error_texts;

int current_device() {
  return context_stack.empty() ? kNoContext : *static_cast<int*>(context_stack.back());
}

// Null for the default streams.
Stream* stream_of(Handle handle) {
  const bool is_default = reinterpret_cast<uintptr_t>(handle) <= kPerThreadStream;
  return is_default ? nullptr : static_cast<Stream*>(handle);
}

Result spoil(Graph& graph) {
  graph.invalidated = true;
  return kCaptureUnsupported;
}

// For the calls that may allocate or synchronise.
Result check_unsafe_call() {
  if (current_device() == kNoContext) return kInvalidContext;
  const bool banned = state.global_capture != nullptr && capture_mode != kCaptureModeRelaxed;
  return banned ? spoil(*state.global_capture) : kSuccess;
}

template <class Work>
Result attempt(Result failure, Work work) {
  try {
    work();
    return kSuccess;
  } catch (const std::runtime_error& error) {
    error_texts[failure] = error.what();
    return failure;
  }
}

}  // namespace

extern "C" {

Result cuInit(unsigned /*flags*/) {
  if (const Result result = attempt(kNoDevice, stand_in::devices)) return result;
  state.initialised = state.init_result == kSuccess;
  return state.init_result;
}

Result cuDriverGetVersion(int* version) {
  *version = state.version;
  return kSuccess;
}

Result cuGetErrorName(Result error, const char** name) {
  thread_local std::string text;
  text = "STAND_IN_ERROR_" + std::to_string(error);
  *name = text.c_str();
  return kSuccess;
}

Result cuGetErrorString(Result error, const char** text) {
  *text = error_texts.contains(error) ? error_texts[error].c_str() : "refused";
  return kSuccess;
}

Result cuDeviceGetCount(int* count) {
  *count = static_cast<int>(stand_in::devices().size());
  return state.initialised ? kSuccess : kNotInitialized;
}

Result cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return kSuccess;
}

Result cuDeviceGetName(char* name, int capacity, int device) {
  std::snprintf(name, capacity, "%s %d", stand_in::devices().at(device).name, device);
  return kSuccess;
}

Result cuDeviceGetAttribute(int* value, Enum attribute, int device) {
  const stand_in::Properties& properties = stand_in::devices().at(device);
  const std::map<Enum, int> values{{kDeviceMajor, properties.major},
                                   {kDeviceMinor, properties.minor},
                                   {kDeviceMultiprocessors, properties.multiprocessors},
                                   {kDeviceSharedBytesOptIn, properties.shared_bytes}};
  if (!values.contains(attribute)) return kInvalidValue;
  *value = values.at(attribute);
  return kSuccess;
}

Result cuDevicePrimaryCtxRetain(Handle* context, int device) {
  const std::lock_guard lock(mutex);
  *context = &contexts.try_emplace(device, device).first->second;
  return kSuccess;
}

Result cuCtxGetCurrent(Handle* context) {
  *context = context_stack.empty() ? nullptr : context_stack.back();
  return kSuccess;
}

Result cuCtxPushCurrent_v2(Handle context) {
  context_stack.push_back(context);
  return kSuccess;
}

Result cuCtxPopCurrent_v2(Handle* context) {
  if (context_stack.empty()) return kInvalidContext;
  *context = context_stack.back();
  context_stack.pop_back();
  return kSuccess;
}

Result cuModuleLoadData(Handle* loaded, const void* image) {
  void* code = nullptr;
  const Result loading = attempt(kInvalidImage, [&] { code = stand_in::load_code(image); });
  const std::lock_guard lock(mutex);
  if (const Result result = check_unsafe_call()) return result;
  if (loading != kSuccess) return loading;
  ++state.modules_loaded;
  modules.push_back({current_device(), code, {}});
  *loaded = &modules.back();
  return kSuccess;
}

Result cuModuleGetFunction(Handle* function, Handle loaded, const char* name) {
  const std::lock_guard lock(mutex);
  Module& owner = *static_cast<Module*>(loaded);
  const void* kernel = stand_in::find_kernel(owner.code, name);
  if (kernel == nullptr) return kNotFound;
  owner.functions[name].kernel = kernel;
  owner.functions[name].device = owner.device;
  *function = &owner.functions[name];
  return kSuccess;
}

Result cuFuncLoad(Handle function) {
  const std::lock_guard lock(mutex);
  static_cast<Function*>(function)->loaded = true;
  return check_unsafe_call();
}

Result cuFuncSetAttribute(Handle function, Enum attribute, int value) {
  const std::lock_guard lock(mutex);
  Function& kernel = *static_cast<Function*>(function);
  if (attribute != kFunctionDynamicSharedBytes ||
      value > stand_in::devices().at(kernel.device).shared_bytes) {
    return kInvalidValue;
  }
  kernel.shared_bytes = value;
  return kSuccess;
}

Result cuLaunchKernelEx(const LaunchConfig* config, Handle function, void** parameters,
                        void** /*extra*/) {
  const std::lock_guard lock(mutex);
  Function& kernel = *static_cast<Function*>(function);
  const Stream* stream = stream_of(config->stream);
  const int device = current_device();
  if (device == kNoContext) return kInvalidContext;
  if (kernel.device != device || (stream != nullptr && stream->device != device)) {
    return kInvalidHandle;
  }
  if (config->grid[0] - 1 >= INT32_MAX || config->block[0] - 1 >= 1024 ||
      static_cast<int>(config->shared_bytes) > kernel.shared_bytes) {
    return kInvalidValue;
  }
  if (!kernel.loaded) ++state.synchronisations;  // Lazy loading.
  kernel.loaded = true;

  bool early = false;
  unsigned cluster_blocks = 1;
  for (unsigned n = 0; n < config->attribute_count; ++n) {
    const auto& [id, value] = config->attributes[n];
    if (id == kLaunchProgrammaticSerialization) early = value[0] == 1;
    if (id == kLaunchClusterDimension) cluster_blocks = value[0] * value[1] * value[2];
  }
  if (cluster_blocks == 0 || config->grid[0] % cluster_blocks != 0) return kInvalidValue;
  uint32_t first_word = 0;
  std::memcpy(&first_word, parameters[0], sizeof(first_word));
  state.launches.push_back({device, config->stream, function, config->grid[0], config->block[0],
                            config->shared_bytes, early, cluster_blocks, first_word});
  return attempt(kLaunchFailed, [&] {
    stand_in::run_kernel(kernel.kernel, state.launches.back(), parameters[0]);
  });
}

Result cuTensorMapEncodeTiled(TensorMap* map, Enum dtype, uint32_t rank, void* data,
                              const uint64_t* extents, const uint64_t* stride_bytes,
                              const uint32_t* box, const uint32_t* steps, Enum interleave,
                              Enum swizzle, Enum promotion, Enum fill) {
  if (current_device() == kNoContext) return kInvalidContext;
  const auto address = reinterpret_cast<uintptr_t>(data);
  bool valid = reinterpret_cast<uintptr_t>(map) % 64 == 0 && address % 16 == 0 && rank >= 1 &&
               rank <= 5 && dtype == kTensorMapUint16 && interleave == kTensorMapNoInterleave &&
               swizzle == kTensorMapSwizzle128 && promotion == kTensorMapPromote128 &&
               fill == kTensorMapFillZero && box[0] % 8 == 0 && box[0] <= 64;
  for (uint32_t axis = 0; valid && axis < rank; ++axis) {
    const uint64_t stride = axis == 0 ? 0 : stride_bytes[axis - 1];
    valid = extents[axis] - 1 < uint64_t{1} << 32 && box[axis] - 1 < 256 && steps[axis] == 1 &&
            stride % 16 == 0 && stride < uint64_t{1} << 40;
  }
  if (!valid) return kInvalidValue;
  *map = stand_in::encode(data, rank, extents, stride_bytes, box);
  return kSuccess;
}

Result cuMemAlloc_v2(uint64_t* address, size_t bytes) {
  const std::lock_guard lock(mutex);
  if (const Result result = check_unsafe_call()) return result;
  if (state.out_of_memory) return kOutOfMemory;
  ++state.allocations;
  *address = reinterpret_cast<uintptr_t>(stand_in::allocate(bytes));
  return kSuccess;
}

Result cuMemsetD32Async(uint64_t address, unsigned value, size_t words, Handle stream) {
  const std::lock_guard lock(mutex);
  pending_fills.push_back({stream, reinterpret_cast<uint32_t*>(address), words, value});
  return kSuccess;
}

Result cuStreamCreate(Handle* stream, unsigned flags) {
  // A blocking stream would wait for the caller's work on the legacy stream.
  if (flags != kStreamNonBlocking) return kInvalidValue;
  *stream = new Stream{.device = current_device()};
  return kSuccess;
}

Result cuStreamDestroy_v2(Handle stream) {
  delete stream_of(stream);
  return kSuccess;
}

Result cuStreamSynchronize(Handle stream) {
  const std::lock_guard lock(mutex);
  if (const Result result = check_unsafe_call()) return result;
  const Stream* own = stream_of(stream);
  if (own != nullptr && own->capturing != nullptr) return spoil(*own->capturing);
  ++state.synchronisations;
  std::erase_if(pending_fills, [&](const Fill& fill) {
    if (fill.stream == stream) std::fill_n(fill.words, fill.count, fill.value);
    return fill.stream == stream;
  });
  return kSuccess;
}

Result cuStreamGetId(Handle stream, uint64_t* id) {
  const Stream* own = stream_of(stream);
  if (own != nullptr && own->capturing != nullptr) return spoil(*own->capturing);
  *id = own == nullptr ? 0 : own->id;
  return kSuccess;
}

Result cuStreamGetCaptureInfo_v2(Handle stream, Enum* status, uint64_t* id, Handle* graph,
                                 const Handle** /*dependencies*/, size_t* /*dependency_count*/) {
  const Stream* own = stream_of(stream);
  *status = kCaptureNone;
  if (own == nullptr || own->capturing == nullptr) return kSuccess;
  *status = own->capturing->invalidated ? kCaptureInvalidated : kCaptureActive;
  *id = own->capturing->capture_id;
  *graph = own->capturing;
  return kSuccess;
}

Result cuThreadExchangeStreamCaptureMode(Enum* mode) {
  std::swap(*mode, capture_mode);
  return kSuccess;
}

Result cuUserObjectCreate(Handle* object, void* data, void (*destroy)(void*), unsigned references,
                          unsigned flags) {
  if (references != 1 || flags != kUserObjectNoDestructorSync) return kInvalidValue;
  *object = new UserObject{data, destroy};
  return kSuccess;
}

Result cuUserObjectRelease(Handle object, unsigned /*references*/) {
  const auto* own = static_cast<UserObject*>(object);
  own->destroy(own->data);
  delete own;
  return kSuccess;
}

Result cuGraphRetainUserObject(Handle graph, Handle object, unsigned references, unsigned flags) {
  if (references != 1 || flags != kGraphUserObjectMove) return kInvalidValue;
  const std::lock_guard lock(mutex);
  const auto* own = static_cast<UserObject*>(object);
  static_cast<Graph*>(graph)->objects.push_back(*own);
  delete own;
  return kSuccess;
}

}  // extern "C"
}  // namespace fulmen::gpu::cu

stand_in::State* stand_in_state() { return &fulmen::gpu::cu::state; }

int stand_in_current_device() { return fulmen::gpu::cu::current_device(); }
