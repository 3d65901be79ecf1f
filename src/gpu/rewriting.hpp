// A plan for a problem with a Reading that its attention kernels cannot apply. It writes copies of
// the tensors that change into the workspace, and runs the plan of a problem over those.
#pragma once

#include <memory>

#include "plan/plan.hpp"

namespace fulmen::gpu {

std::unique_ptr<Plan> make_rewriting_plan(const Problem& problem);

}  // namespace fulmen::gpu
