// The portable GPU back end, for sm_80 and later.
#pragma once

#include <memory>
#include <vector>

#include "common/cache_parameters.h"
#include "common/features.h"
#include "gpu/device.hpp"
#include "plan/plan.hpp"

namespace fulmen::portable {

std::unique_ptr<Plan> make_forward(const Problem& problem);
std::unique_ptr<Plan> make_backward(const Problem& problem);

// A program, and the shared memory that its main kernel is launched with.
struct SizedProgram {
  gpu::Program program;
  int shared_bytes;
};

// What a program is compiled for, besides the type, the head dims and the device.
struct Options {
  Features features{};
  bool deterministic = false;
  CacheKind cache = CacheKind::kNone;
  bool looping = false;  // Multiprocessors are to stay free.
};

// Every program that a plan with these options can ask for on such a device. Needs no GPU.
std::vector<SizedProgram> all_programs(const gpu::DeviceProperties& device,
                                       const Options& options = {});

}  // namespace fulmen::portable
