// The programs of the small kernels that both families run around their attention kernels.
#pragma once

#include <string>

#include "gpu/device.hpp"

namespace fulmen::gpu {

// The architecture that NVRTC compiles for, as "sm_86".
std::string arch_of(const DeviceProperties& device);

// Clears the outputs of tokens in no sequence, and checks the offsets.
Program utility_program(const std::string& arch);
// Repacks operands.
Program copy_program(const std::string& arch);
// Packs boolean tensors and builds the tile map.
Program masks_program(const std::string& arch);

// The grid of a kernel that has blocks of kUtilityThreads and loops over its work.
uint32_t utility_blocks(const DeviceProperties& device, int64_t threads);

}  // namespace fulmen::gpu
