#include "plan/plan.hpp"

#include "cpu/plan.hpp"
#include "gpu/plan.hpp"

namespace fulmen {

std::unique_ptr<Plan> make_plan(const Problem& problem) {
  return problem.device == FULMEN_CPU ? cpu::make_plan(problem) : gpu::make_plan(problem);
}

}  // namespace fulmen
