#include "gpu/plan.hpp"

#include <cstdlib>
#include <string>

#include "gpu/decode/plan.hpp"
#include "gpu/device.hpp"
#include "gpu/hopper/plan.hpp"
#include "gpu/portable/plan.hpp"
#include "gpu/rewriting.hpp"
#include "problem/error.hpp"

namespace fulmen::gpu {

std::string_view forced_family() {
  const char* variable = std::getenv("FULMEN_GPU_KERNELS");
  const std::string_view family = variable == nullptr ? "" : variable;
  if (!family.empty() && family != "hopper" && family != "portable" && family != "decode") {
    fail(FULMEN_INVALID_ARGUMENT, "FULMEN_GPU_KERNELS is \"", family,
         "\", but must be hopper, portable, decode, or empty to leave the choice to Fulmen.");
  }
  return family;
}

std::unique_ptr<Plan> make_plan(const Problem& problem) {
  const std::string_view family = forced_family();
  const DeviceProperties& device = device_properties(problem.device_index);
  if (device.major < 8) {
    fail(FULMEN_UNSUPPORTED, "CUDA device ", device.ordinal, " (", device.name,
         ") has compute capability ", device.major, ".", device.minor,
         ", but the GPU kernels need 8.0 (Ampere) or later. Tensors on the CPU work everywhere.");
  }
  if (family.empty() || family == "decode") {
    const std::string obstacle = decode::obstacle(problem);
    if (obstacle.empty() && (family == "decode" || decode::suits(problem, device))) {
      const bool needs_copies = problem.has_reading() && !decode::applies_reading(problem);
      return needs_copies ? make_rewriting_plan(problem) : decode::make_plan(problem);
    }
    if (family == "decode") {
      fail(FULMEN_UNSUPPORTED, "FULMEN_GPU_KERNELS is decode, but ", obstacle,
           ". Unset it, and other kernels take the problem.");
    }
  }
  if (problem.has_reading()) return make_rewriting_plan(problem);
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
