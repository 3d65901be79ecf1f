// The programs of the small kernels that both families run around their attention kernels, and
// the sizes of grids.
#pragma once

#include <initializer_list>
#include <string>

#include "gpu/device.hpp"
#include "problem/problem.hpp"

namespace fulmen::gpu {

// The architecture that NVRTC compiles for, as "sm_86".
std::string arch_of(const DeviceProperties& device);

// Clears the outputs of tokens in no sequence, and checks the offsets.
Program utility_program(const std::string& arch);
// Repacks operands.
Program copy_program(const std::string& arch);
// Appends to a cache, rotates q, and checks lengths, pages and positions.
Program append_program(const std::string& arch);
// Writes copies of q, k and v that are decoded, scaled and rotated.
Program rewrite_program(const std::string& arch);
// Packs boolean tensors and builds the tile map.
Program masks_program(const std::string& arch);
// Prepares and finishes the optional results.
Program rows_program(const std::string& arch);

// One of those, in the form for a batch with lengths if the problem is one.
Program helper_for(const Problem& problem, Program (*helper)(const std::string& arch),
                   const DeviceProperties& device);

// Whether any query can have a key.
bool has_scores(const Problem& problem);

// The product, or it throws if a kernel cannot count that many `things`.
uint32_t countable(std::initializer_list<int64_t> factors, const char* things);

// The grid of a kernel that has blocks of kUtilityThreads and loops over its work.
uint32_t utility_blocks(const DeviceProperties& device, int64_t threads);

}  // namespace fulmen::gpu
