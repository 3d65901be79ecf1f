// The parts of the CUDA driver's and NVRTC's interfaces that we use, so that the build needs no
// toolkit. tests/cpp/gpu/cuda_api_test.cpp checks every line against the toolkit's headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "common/tensor_map.h"

namespace fulmen::gpu::cu {

using Result = int;
using Enum = int;
using Handle = void*;  // A context, module, function, stream, graph, user object or program.

constexpr Result kSuccess = 0;
constexpr Result kOutOfMemory = 2;
constexpr Result kNotInitialized = 3;
constexpr Result kNoDevice = 100;
constexpr Result kNvrtcOutOfMemory = 1;
constexpr Result kNvrtcInvalidOption = 5;

constexpr Enum kDeviceMultiprocessors = 16;
constexpr Enum kDeviceMajor = 75;
constexpr Enum kDeviceMinor = 76;
constexpr Enum kDeviceSharedBytesOptIn = 97;
constexpr Enum kFunctionDynamicSharedBytes = 8;
constexpr Enum kLaunchClusterDimension = 4;
constexpr Enum kLaunchProgrammaticSerialization = 6;

constexpr uintptr_t kLegacyStream = 1;
constexpr uintptr_t kPerThreadStream = 2;
constexpr unsigned kStreamNonBlocking = 1;
constexpr Enum kCaptureNone = 0;
constexpr Enum kCaptureActive = 1;
constexpr Enum kCaptureModeRelaxed = 2;
constexpr unsigned kUserObjectNoDestructorSync = 1;
constexpr unsigned kGraphUserObjectMove = 1;

constexpr Enum kTensorMapUint16 = 1;
constexpr Enum kTensorMapNoInterleave = 0;
constexpr Enum kTensorMapSwizzle128 = 3;
constexpr Enum kTensorMapPromote128 = 2;
constexpr Enum kTensorMapFillZero = 0;

struct LaunchAttribute {
  Enum id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

// X(symbol, parameters). These are the exported symbols, which cuda.h hides behind macros: the name
// without its suffix is an older function. Every CUDA 12 driver has them all. Having no _ptsz
// suffix, they read a null stream as the legacy default stream.
// clang-format off
#define FULMEN_DRIVER_FUNCTIONS(X)                                                                 \
  X(cuInit, unsigned flags)                                                                        \
  X(cuDriverGetVersion, int* version)                                                              \
  X(cuGetErrorName, Result error, const char** name)                                               \
  X(cuGetErrorString, Result error, const char** text)                                             \
  X(cuDeviceGetCount, int* count)                                                                  \
  X(cuDeviceGet, int* device, int ordinal)                                                         \
  X(cuDeviceGetName, char* name, int capacity, int device)                                         \
  X(cuDeviceGetAttribute, int* value, Enum attribute, int device)                                  \
  X(cuDevicePrimaryCtxRetain, Handle* context, int device)                                         \
  X(cuCtxGetCurrent, Handle* context)                                                              \
  X(cuCtxPushCurrent_v2, Handle context)                                                           \
  X(cuCtxPopCurrent_v2, Handle* context)                                                           \
  X(cuModuleLoadData, Handle* loaded, const void* image)                                           \
  X(cuModuleGetFunction, Handle* function, Handle loaded, const char* name)                        \
  X(cuFuncSetAttribute, Handle function, Enum attribute, int value)                                \
  X(cuLaunchKernelEx, const LaunchConfig* config, Handle function, void** parameters,              \
    void** extra)                                                                                  \
  X(cuTensorMapEncodeTiled, TensorMap* map, Enum dtype, uint32_t rank, void* data,                 \
    const uint64_t* extents, const uint64_t* stride_bytes, const uint32_t* box,                    \
    const uint32_t* steps, Enum interleave, Enum swizzle, Enum promotion, Enum fill)               \
  X(cuMemAlloc_v2, uint64_t* address, size_t bytes)                                                \
  X(cuMemsetD32Async, uint64_t address, unsigned value, size_t words, Handle stream)               \
  X(cuStreamCreate, Handle* stream, unsigned flags)                                                \
  X(cuStreamDestroy_v2, Handle stream)                                                             \
  X(cuStreamSynchronize, Handle stream)                                                            \
  X(cuStreamGetId, Handle stream, uint64_t* id)                                                    \
  X(cuStreamGetCaptureInfo_v2, Handle stream, Enum* status, uint64_t* id, Handle* graph,           \
    const Handle** dependencies, size_t* dependency_count)                                         \
  X(cuThreadExchangeStreamCaptureMode, Enum* mode)                                                 \
  X(cuUserObjectCreate, Handle* object, void* data, void (*destroy)(void*), unsigned references,   \
    unsigned flags)                                                                                \
  X(cuUserObjectRelease, Handle object, unsigned references)                                       \
  X(cuGraphRetainUserObject, Handle graph, Handle object, unsigned references, unsigned flags)

// Null before CUDA 12.4.
#define FULMEN_OPTIONAL_DRIVER_FUNCTIONS(X)                                                        \
  X(cuFuncLoad, Handle function)

#define FULMEN_NVRTC_FUNCTIONS(X)                                                                  \
  X(nvrtcVersion, int* major, int* minor)                                                          \
  X(nvrtcCreateProgram, Handle* program, const char* source, const char* name, int headers,        \
    const char* const* header_texts, const char* const* header_names)                              \
  X(nvrtcDestroyProgram, Handle* program)                                                          \
  X(nvrtcCompileProgram, Handle program, int count, const char* const* options)                    \
  X(nvrtcGetProgramLogSize, Handle program, size_t* bytes)                                         \
  X(nvrtcGetProgramLog, Handle program, char* log)                                                 \
  X(nvrtcGetCUBINSize, Handle program, size_t* bytes)                                              \
  X(nvrtcGetCUBIN, Handle program, char* cubin)
// clang-format on

#define FULMEN_POINTER(symbol, ...) std::add_pointer_t<Result(__VA_ARGS__)> symbol = nullptr;

struct DriverFunctions {
  FULMEN_DRIVER_FUNCTIONS(FULMEN_POINTER)
  FULMEN_OPTIONAL_DRIVER_FUNCTIONS(FULMEN_POINTER)
};

struct NvrtcFunctions {
  FULMEN_NVRTC_FUNCTIONS(FULMEN_POINTER)
  const char* (*nvrtcGetErrorString)(Result error) = nullptr;
};

#undef FULMEN_POINTER

}  // namespace fulmen::gpu::cu
