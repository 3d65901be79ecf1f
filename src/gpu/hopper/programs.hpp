// The closed set of Hopper kernels: which one serves a problem, and its source.
#pragma once

#include <cstdint>
#include <vector>

#include "gpu/compiler.hpp"
#include "hopper/backward_parameters.h"
#include "hopper/forward_parameters.h"
#include "problem/problem.hpp"

namespace fulmen::hopper {

ForwardConfig forward_config(const Problem& problem, int multiprocessors);
BackwardConfig backward_config(const Problem& problem, int multiprocessors);

gpu::Program program_of(const ForwardConfig& config);
// `file` is "backward", or "dbias" for the kernel that follows it.
gpu::Program program_of(const BackwardConfig& config, const char* file = "backward");

}  // namespace fulmen::hopper
