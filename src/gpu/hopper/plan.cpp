#include "gpu/hopper/plan.hpp"

#include "problem/error.hpp"

namespace fulmen::hopper {

std::unique_ptr<Plan> make_plan(const Problem& /*problem*/) {
  fail(FULMEN_UNSUPPORTED, "the Hopper back end is not built");
}

std::vector<gpu::Program> all_programs() { return {}; }

}  // namespace fulmen::hopper
