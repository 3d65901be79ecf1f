// The plans of the two passes.
#pragma once

#include <memory>

#include "cpu/kernels.hpp"
#include "plan/plan.hpp"

namespace fulmen::cpu {

std::unique_ptr<Plan> make_forward_plan(const Problem& problem, const Kernels& kernels);
std::unique_ptr<Plan> make_backward_plan(const Problem& problem, const Kernels& kernels);

}  // namespace fulmen::cpu
