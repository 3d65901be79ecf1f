// The plans of the most recently used problems.
#pragma once

#include <memory>

#include "description.hpp"
#include "fulmen/fulmen.h"

namespace fulmen::python {

// Shared, since a plan may leave the cache while another thread runs it.
using SharedPlan = std::shared_ptr<const fulmen_plan>;

// Any thread may call it.
fulmen_status find_plan(const Description& description, SharedPlan& plan);

// The same with a Python exception for a failure. Call it with the GIL held.
SharedPlan plan_for(const Description& description);

}  // namespace fulmen::python
