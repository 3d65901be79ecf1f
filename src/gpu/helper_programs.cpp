#include "gpu/helper_programs.hpp"

#include "common/utility_parameters.h"
#include "problem/error.hpp"

namespace fulmen::gpu {

std::string arch_of(const DeviceProperties& device) {
  return concat("sm_", device.major, device.minor, device.major == 9 ? "a" : "");
}

Program utility_program(const std::string& arch) {
  return {"utility", "#include \"common/utility.cuh\"\n", arch};
}

Program copy_program(const std::string& arch) {
  return {"copy", "#include \"common/copy.cuh\"\n", arch};
}

Program masks_program(const std::string& arch) {
  return {"masks", "#include \"common/build_tile_map.cuh\"\n#include \"common/pack_bits.cuh\"\n",
          arch};
}

uint32_t utility_blocks(const DeviceProperties& device, int64_t threads) {
  // Several waves, so that the last is a small share whatever a kernel's occupancy.
  const int64_t most = int64_t{device.multiprocessors} * 48;
  return clamp<int64_t>(ceil_div<int64_t>(threads, kUtilityThreads), 1, most);
}

}  // namespace fulmen::gpu
