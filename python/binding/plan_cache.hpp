// The plans of the most recently used problems.
#pragma once

#include <memory>

#include "description.hpp"
#include "fulmen/fulmen.h"

namespace fulmen::python {

// Shared, since a plan may leave the cache while another thread runs it.
using SharedPlan = std::shared_ptr<const fulmen_plan>;

// Call it with the GIL held, which is the cache's lock.
SharedPlan plan_for(const Description& description);

}  // namespace fulmen::python
