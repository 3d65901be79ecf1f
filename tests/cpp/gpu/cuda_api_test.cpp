// Our declarations of the driver and NVRTC, against the toolkit's.
#include "gpu/cuda_api.hpp"

#include <gtest/gtest.h>

#if __has_include(<cuda.h>) && __has_include(<nvrtc.h>)

// With this, cuda.h declares each exported symbol under its own name, and hides none with a macro.
#define __CUDA_API_VERSION_INTERNAL  // NOLINT(bugprone-reserved-identifier)
#include <cuda.h>
#include <nvrtc.h>

#include <cstddef>
#include <type_traits>

#include "../../../shims/paddle/memory_api.hpp"

namespace fulmen::gpu::cu {
namespace {

template <class T>
concept Complete = requires {
  sizeof(T);
};

// Whether two types are passed and laid out alike.
template <class Ours, class Theirs>
struct Alike {
  static constexpr bool decide() {
    if constexpr (std::is_void_v<Ours>) {
      return std::is_void_v<Theirs> || !Complete<Theirs>;
    } else if constexpr (!Complete<Theirs> || std::is_pointer_v<Ours> ||
                         std::is_pointer_v<Theirs>) {
      return false;
    } else {
      return sizeof(Ours) == sizeof(Theirs) && std::is_class_v<Ours> == std::is_class_v<Theirs> &&
             std::is_floating_point_v<Ours> == std::is_floating_point_v<Theirs>;
    }
  }
  static constexpr bool value = decide();
};

template <class Ours, class Theirs>
struct Alike<Ours*, Theirs*> : Alike<std::remove_cv_t<Ours>, std::remove_cv_t<Theirs>> {};

template <class OurResult, class... Ours, class TheirResult, class... Theirs>
requires(sizeof...(Ours) ==
         sizeof...(Theirs)) struct Alike<OurResult(Ours...), TheirResult(Theirs...)> {
  static constexpr bool value =
      Alike<OurResult, TheirResult>::value && (Alike<Ours, Theirs>::value && ...);
};

template <class Ours, class Theirs>
constexpr bool kAlike = Alike<Ours, Theirs>::value;

TEST(CudaApi, FunctionsMatch) {
#define FULMEN_COMPARE(symbol, ...) \
  EXPECT_TRUE((kAlike<Result(__VA_ARGS__), decltype(::symbol)>)) << #symbol;
  FULMEN_DRIVER_FUNCTIONS(FULMEN_COMPARE)
  FULMEN_MEMORY_FUNCTIONS(FULMEN_COMPARE)
  FULMEN_NVRTC_FUNCTIONS(FULMEN_COMPARE)
#if CUDA_VERSION >= 12040
  FULMEN_OPTIONAL_DRIVER_FUNCTIONS(FULMEN_COMPARE)
#endif
#undef FULMEN_COMPARE
  EXPECT_TRUE(
      (kAlike<decltype(NvrtcFunctions::nvrtcGetErrorString), decltype(&::nvrtcGetErrorString)>));
}

TEST(CudaApi, ASymbolOfTheWrongVersionWouldBeCaught) {
  EXPECT_FALSE((kAlike<decltype(DriverFunctions::cuMemAlloc_v2), decltype(&::cuMemAlloc)>));
  EXPECT_FALSE((kAlike<decltype(DriverFunctions::cuStreamGetCaptureInfo_v2),
                       decltype(&::cuStreamGetCaptureInfo)>));
}

TEST(CudaApi, ConstantsMatch) {
  EXPECT_EQ(kSuccess, CUDA_SUCCESS);
  EXPECT_EQ(kSuccess, NVRTC_SUCCESS);
  EXPECT_EQ(kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(kNotInitialized, CUDA_ERROR_NOT_INITIALIZED);
  EXPECT_EQ(kNoDevice, CUDA_ERROR_NO_DEVICE);
  EXPECT_EQ(kNvrtcOutOfMemory, NVRTC_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(kNvrtcInvalidOption, NVRTC_ERROR_INVALID_OPTION);
  EXPECT_EQ(kDeviceMultiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  EXPECT_EQ(kDeviceMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  EXPECT_EQ(kDeviceMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  EXPECT_EQ(kDeviceSharedBytesOptIn, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  EXPECT_EQ(kFunctionDynamicSharedBytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  EXPECT_EQ(kLaunchClusterDimension, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
  EXPECT_EQ(kLaunchProgrammaticSerialization,
            CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
  EXPECT_EQ(kLegacyStream, reinterpret_cast<uintptr_t>(CU_STREAM_LEGACY));
  EXPECT_EQ(kPerThreadStream, reinterpret_cast<uintptr_t>(CU_STREAM_PER_THREAD));
  EXPECT_EQ(kStreamNonBlocking, CU_STREAM_NON_BLOCKING);
  EXPECT_EQ(kCaptureNone, CU_STREAM_CAPTURE_STATUS_NONE);
  EXPECT_EQ(kCaptureActive, CU_STREAM_CAPTURE_STATUS_ACTIVE);
  EXPECT_EQ(kCaptureModeRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED);
  EXPECT_EQ(kUserObjectNoDestructorSync, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  EXPECT_EQ(kGraphUserObjectMove, CU_GRAPH_USER_OBJECT_MOVE);
  EXPECT_EQ(kTensorMapUint16, CU_TENSOR_MAP_DATA_TYPE_UINT16);
  EXPECT_EQ(kTensorMapNoInterleave, CU_TENSOR_MAP_INTERLEAVE_NONE);
  EXPECT_EQ(kTensorMapSwizzle128, CU_TENSOR_MAP_SWIZZLE_128B);
  EXPECT_EQ(kTensorMapPromote128, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
  EXPECT_EQ(kTensorMapFillZero, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

TEST(CudaApi, MemoryPoolsMatch) {
  EXPECT_EQ(kAllocationPinned, CU_MEM_ALLOCATION_TYPE_PINNED);
  EXPECT_EQ(kLocationDevice, CU_MEM_LOCATION_TYPE_DEVICE);
  EXPECT_EQ(kPoolReleaseThreshold, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD);
  EXPECT_EQ(sizeof(PoolProperties), sizeof(CUmemPoolProps));
  EXPECT_EQ(offsetof(PoolProperties, allocation_type), offsetof(CUmemPoolProps, allocType));
  EXPECT_EQ(offsetof(PoolProperties, location_type), offsetof(CUmemPoolProps, location.type));
  EXPECT_EQ(offsetof(PoolProperties, device), offsetof(CUmemPoolProps, location.id));
}

TEST(CudaApi, StructsMatch) {
  EXPECT_EQ(sizeof(TensorMap), sizeof(CUtensorMap));
  EXPECT_EQ(sizeof(LaunchAttribute), sizeof(CUlaunchAttribute));
  EXPECT_EQ(offsetof(LaunchAttribute, value),
            offsetof(CUlaunchAttribute, value.programmaticStreamSerializationAllowed));
  EXPECT_EQ(sizeof(LaunchConfig), sizeof(CUlaunchConfig));
  EXPECT_EQ(offsetof(LaunchConfig, grid), offsetof(CUlaunchConfig, gridDimX));
  EXPECT_EQ(offsetof(LaunchConfig, block), offsetof(CUlaunchConfig, blockDimX));
  EXPECT_EQ(offsetof(LaunchConfig, shared_bytes), offsetof(CUlaunchConfig, sharedMemBytes));
  EXPECT_EQ(offsetof(LaunchConfig, stream), offsetof(CUlaunchConfig, hStream));
  EXPECT_EQ(offsetof(LaunchConfig, attributes), offsetof(CUlaunchConfig, attrs));
  EXPECT_EQ(offsetof(LaunchConfig, attribute_count), offsetof(CUlaunchConfig, numAttrs));
}

}  // namespace
}  // namespace fulmen::gpu::cu

#else

TEST(CudaApi, MatchesTheToolkit) {
  GTEST_SKIP() << "cuda.h and nvrtc.h were not found. Set FULMEN_CUDA_HEADERS to their folder.";
}

#endif
