// The Hopper back end.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "gpu/device.hpp"
#include "plan/plan.hpp"

namespace fulmen::hopper {

// Why these kernels cannot take the problem on the device. Empty if they can.
std::string obstacle(const Problem& problem, const gpu::DeviceProperties& device);

std::unique_ptr<Plan> make_plan(const Problem& problem);

// Every program without Features that a plan can ask for. Needs no GPU.
std::vector<gpu::Program> all_programs();

// Each of gpu::sample_features() at each head dim. Packing, ranges and order take turns, for four
// rounds if `whole`.
std::vector<gpu::Program> sample_programs(bool whole);

// A few forward programs that read a cache. If `whole`, each of those features and none, at each
// head dim, dense and packed, for both kinds of cache.
std::vector<gpu::Program> sample_cache_programs(bool whole);

}  // namespace fulmen::hopper
