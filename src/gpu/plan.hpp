// Chooses between the two families of GPU kernels.
#pragma once

#include <memory>
#include <string_view>

#include "plan/plan.hpp"

namespace fulmen::gpu {

// What FULMEN_GPU_KERNELS names, which is mostly nothing. Throws if that is no family.
std::string_view forced_family();

// The Hopper kernels where they take the problem, or else the portable ones, unless the environment
// variable FULMEN_GPU_KERNELS names a family.
std::unique_ptr<Plan> make_plan(const Problem& problem);

}  // namespace fulmen::gpu
