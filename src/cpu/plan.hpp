// The CPU back end.
#pragma once

#include <memory>
#include <string>

#include "plan/plan.hpp"

namespace fulmen::cpu {

std::unique_ptr<Plan> make_plan(const Problem& problem);

// "name: value" lines for fulmen_system_report.
std::string report();

}  // namespace fulmen::cpu
