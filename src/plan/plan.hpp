// What every back end makes of a problem.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "problem/problem.hpp"

namespace fulmen {

struct PlanSummary {
  const char* backend;
  std::string kernel;
  std::string repacked;
  int32_t query_tile;
  int32_t key_tile;
};

// Cheap to make, since a decoding loop makes one for every step, and safe to run from several
// threads at once.
class Plan {
 public:
  explicit Plan(const Problem& problem) : problem_(problem) {}
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;
  virtual ~Plan() = default;

  const Problem& problem() const { return problem_; }

  virtual PlanSummary summary() const = 0;
  virtual size_t workspace_bytes() const = 0;
  virtual void prepare() const {}
  // The arguments have passed Problem::check, and the workspace is large enough and aligned to
  // WorkspaceLayout::kAlignment.
  virtual void run(const fulmen_arguments& arguments) const = 0;

  virtual size_t tile_map_bytes() const { return 0; }
  // The arguments have passed Problem::check_for_map, and the map is large enough.
  virtual void build_tile_map(const fulmen_arguments& /*arguments*/) const {}

 private:
  Problem problem_;
};

// Chooses the back end.
std::unique_ptr<Plan> make_plan(const Problem& problem);

}  // namespace fulmen
