// The Hopper back end.
#pragma once

#include <memory>
#include <vector>

#include "gpu/compiler.hpp"
#include "plan/plan.hpp"

namespace fulmen::hopper {

std::unique_ptr<Plan> make_plan(const Problem& problem);

// Every program that a plan can ask for. Needs no GPU.
std::vector<gpu::Program> all_programs();

}  // namespace fulmen::hopper
