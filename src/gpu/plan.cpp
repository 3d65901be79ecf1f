#include "gpu/plan.hpp"

#include <cstdlib>
#include <string>
#include <string_view>

#include "gpu/device.hpp"
#include "gpu/hopper/plan.hpp"
#include "gpu/portable/plan.hpp"
#include "problem/error.hpp"

namespace fulmen::gpu {

std::unique_ptr<Plan> make_plan(const Problem& problem) {
  const char* variable = std::getenv("FULMEN_GPU_KERNELS");
  const std::string_view family = variable == nullptr ? "" : variable;
  if (!family.empty() && family != "hopper" && family != "portable") {
    fail(FULMEN_INVALID_ARGUMENT, "FULMEN_GPU_KERNELS is \"", family,
         "\", but must be hopper, portable, or empty to leave the choice to Fulmen.");
  }
  const DeviceProperties& device = device_properties(problem.device_index);
  if (device.major < 8) {
    fail(FULMEN_UNSUPPORTED, "CUDA device ", device.ordinal, " (", device.name,
         ") has compute capability ", device.major, ".", device.minor,
         ", but the GPU kernels need 8.0 (Ampere) or later. Tensors on the CPU work everywhere.");
  }
  if (family != "portable") {
    const std::string obstacle = hopper::obstacle(problem, device);
    if (obstacle.empty()) return hopper::make_plan(problem);
    if (family == "hopper") {
      fail(FULMEN_UNSUPPORTED, "FULMEN_GPU_KERNELS is hopper, but ", obstacle,
           ". Unset it, and the portable kernels take the problem.");
    }
  }
  return problem.is_backward() ? portable::make_backward(problem) : portable::make_forward(problem);
}

}  // namespace fulmen::gpu
