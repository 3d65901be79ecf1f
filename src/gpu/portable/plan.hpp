// The portable GPU back end, for sm_80 and later.
#pragma once

#include <memory>
#include <vector>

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

// Every program that a plan for such a device can ask for. Needs no GPU.
std::vector<SizedProgram> all_programs(const gpu::DeviceProperties& device);

}  // namespace fulmen::portable
