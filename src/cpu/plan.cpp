#include "cpu/plan.hpp"

#include "cpu/dispatch.hpp"
#include "cpu/passes.hpp"
#include "cpu/threads.hpp"
#include "problem/error.hpp"

namespace fulmen::cpu {

std::unique_ptr<Plan> make_plan(const Problem& problem) {
  const Kernels& kernels = choose_kernels();
  return problem.is_backward() ? make_backward_plan(problem, kernels)
                               : make_forward_plan(problem, kernels);
}

std::string report() {
  std::string chosen;
  try {
    chosen = concat(choose_kernels().name, " (this processor runs ", supported_names(), ")");
  } catch (const Failure& failure) {
    chosen = concat("none (", failure.what(), ")");
  }
  return concat("cpu kernels: ", chosen, "\ncpu threads: ", default_threads(), " (",
                thread_source(), ")\n");
}

}  // namespace fulmen::cpu
