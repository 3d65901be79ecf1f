// The closed set of portable kernels: which one serves a problem on a device, and its source.
#pragma once

#include "gpu/device.hpp"
#include "gpu/portable/plan.hpp"
#include "portable/backward_parameters.h"
#include "portable/forward_parameters.h"
#include "problem/problem.hpp"

namespace fulmen::portable {

// All that a kernel's source depends on, besides the device.
struct Structure {
  Element element;
  int qk_dim;
  int v_dim;
  Options options;
};

Structure structure_of(const Problem& problem);

ForwardConfig forward_config(const Structure& structure, const gpu::DeviceProperties& device);
BackwardConfig backward_config(const Structure& structure, const gpu::DeviceProperties& device);

// The blocks that are launched for that many items.
template <class Config>
uint32_t grid_of(const Config& config, uint32_t items, int32_t multiprocessors) {
  return config.looping ? lesser<uint32_t>(items, multiprocessors * config.resident_blocks) : items;
}

gpu::Program program_of(const ForwardConfig& config, const gpu::DeviceProperties& device);
gpu::Program program_of(const BackwardConfig& config, const gpu::DeviceProperties& device);

}  // namespace fulmen::portable
