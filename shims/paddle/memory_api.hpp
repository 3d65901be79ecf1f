// The parts of the CUDA driver that only Paddle's libraries use, in the manner of gpu/cuda_api.hpp.
#pragma once

#include "gpu/cuda_api.hpp"

namespace fulmen::gpu::cu {

constexpr Enum kAllocationPinned = 1;
constexpr Enum kLocationDevice = 1;
constexpr Enum kPoolReleaseThreshold = 4;

struct PoolProperties {
  Enum allocation_type;
  Enum handle_types;
  Enum location_type;
  int device;
  uint64_t zeros[9];
};

// clang-format off
#define FULMEN_MEMORY_FUNCTIONS(X)                                                                 \
  X(cuCtxGetDevice, int* device)                                                                   \
  X(cuMemPoolCreate, Handle* pool, const PoolProperties* properties)                               \
  X(cuMemPoolSetAttribute, Handle pool, Enum attribute, void* value)                               \
  X(cuMemAllocFromPoolAsync, uint64_t* address, size_t bytes, Handle pool, Handle stream)          \
  X(cuMemFreeAsync, uint64_t address, Handle stream)                                               \
  X(cuMemcpyDtoHAsync_v2, void* to, uint64_t from, size_t bytes, Handle stream)
// clang-format on

#define FULMEN_POINTER(symbol, ...) std::add_pointer_t<Result(__VA_ARGS__)> symbol = nullptr;

struct MemoryFunctions {
  FULMEN_MEMORY_FUNCTIONS(FULMEN_POINTER)
};

#undef FULMEN_POINTER

}  // namespace fulmen::gpu::cu
