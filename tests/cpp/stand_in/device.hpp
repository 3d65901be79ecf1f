// What stands behind the stand-in driver. idle_device.cpp runs nothing, and the emulator runs the
// kernels. An exception from these becomes the driver's error, and its text.
#pragma once

#include <vector>

#include "stand_in/driver.hpp"

namespace stand_in {

using fulmen::gpu::cu::Result;

struct Properties {
  const char* name;
  int major;
  int minor;
  int multiprocessors;
  int shared_bytes;
};

const std::vector<Properties>& devices();

// May run on several threads at once.
void* load_code(const void* image);

// Null if there is none.
const void* find_kernel(void* code, const char* name);

void run_kernel(const void* kernel, const Launch& launch, const void* parameters);

// Of valid arguments.
fulmen::TensorMap encode(void* data, uint32_t rank, const uint64_t* extents,
                         const uint64_t* stride_bytes, const uint32_t* box);

// Full of ones.
void* allocate(size_t bytes);

}  // namespace stand_in
