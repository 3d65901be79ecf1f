// The backward pass for heads that are too wide for the main Hopper kernels.
#pragma once

#include <memory>
#include <vector>

#include "gpu/compiler.hpp"
#include "plan/plan.hpp"

namespace fulmen::hopper {

std::unique_ptr<Plan> make_wide_backward(const Problem& problem);

// A few that hold every option but the biases between them. Needs no GPU.
std::vector<gpu::Program> sample_wide_programs();

}  // namespace fulmen::hopper
