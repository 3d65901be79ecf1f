#include "cpu/plan.hpp"

#include "cpu/dispatch.hpp"
#include "cpu/passes.hpp"
#include "cpu/threads.hpp"
#include "problem/error.hpp"

namespace fulmen::cpu {

PassPlan::PassPlan(const Problem& problem, const Kernels& kernels)
    : Plan(problem), kernels_(kernels) {
  const auto bytes = static_cast<int64_t>(CellMap::bytes(problem));
  if (problem.has_tile_map == 0) map_ = layout_.reserve({bytes});
}

void PassPlan::build_tile_map(const fulmen_arguments& arguments) const {
  CellMap(problem(), arguments.tile_map).build(arguments, /*for_one_run=*/false);
}

Extras PassPlan::prepare_extras(const fulmen_arguments& arguments) const {
  const bool is_given = problem().has_tile_map != 0;
  const CellMap map(problem(), is_given ? arguments.tile_map : workspace_at<void>(arguments, map_));
  if (!is_given) map.build(arguments, /*for_one_run=*/true);
  return {problem(), arguments, kernels_, map};
}

std::unique_ptr<Plan> make_plan(const Problem& problem) {
  const Kernels& kernels = choose_kernels(problem.kv_dtype == FULMEN_BFLOAT16);
  return problem.is_backward() ? make_backward_plan(problem, kernels)
                               : make_forward_plan(problem, kernels);
}

std::string report() {
  std::string chosen;
  try {
    chosen = concat(choose_kernels(false).name, " (this processor runs ", supported_names(), ")");
  } catch (const Failure& failure) {
    chosen = concat("none (", failure.what(), ")");
  }
  return concat("cpu kernels: ", chosen, "\ncpu threads: ", default_threads(), " (",
                thread_source(), ")\n");
}

}  // namespace fulmen::cpu
