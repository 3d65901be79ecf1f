// The GPU back end for few queries, for sm_80 and later.
#pragma once

#include <memory>
#include <string>

#include "gpu/device.hpp"
#include "plan/plan.hpp"

namespace fulmen::decode {

// Why the decode kernels cannot take the problem, or nothing if they can.
std::string obstacle(const Problem& problem);

// Whether they are the better choice for every sequence of a problem that they can take.
bool suits(const Problem& problem, const gpu::DeviceProperties& device);

// Whether they rotate and scale as they read, for a problem with a Reading that they can take.
// Otherwise they must be given copies.
bool applies_reading(const Problem& problem);

std::unique_ptr<Plan> make_plan(const Problem& problem);

}  // namespace fulmen::decode
