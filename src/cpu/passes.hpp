// The plans of the two passes.
#pragma once

#include <memory>

#include "cpu/window.hpp"
#include "plan/plan.hpp"
#include "plan/workspace.hpp"

namespace fulmen::cpu {

// What both share: the kernels, the workspace and the tile map.
class PassPlan : public Plan {
 public:
  PassPlan(const Problem& problem, const Kernels& kernels);

  size_t workspace_bytes() const final { return layout_.bytes(); }
  size_t tile_map_bytes() const final { return CellMap::bytes(problem()); }
  void build_tile_map(const fulmen_arguments& arguments) const final;

 protected:
  // Builds the tile map, unless the caller has.
  Extras prepare_extras(const fulmen_arguments& arguments) const;

  const Kernels& kernels_;
  WorkspaceLayout layout_;

 private:
  size_t map_ = 0;
};

std::unique_ptr<Plan> make_forward_plan(const Problem& problem, const Kernels& kernels);
std::unique_ptr<Plan> make_backward_plan(const Problem& problem, const Kernels& kernels);

}  // namespace fulmen::cpu
