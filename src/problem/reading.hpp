// The rules for what changes q, k and v as they are read: rotary_rates, the scales of a cache's
// slots, and tail_scale.
#pragma once

#include "problem/problem.hpp"

namespace fulmen {

// `name` is the tensor that gives so many pairs.
void check_rotated_columns(const char* name, int64_t pairs, const Problem& problem);

// After all other checks.
void check_reading(Problem& problem);

}  // namespace fulmen
