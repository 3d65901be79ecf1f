#include "gpu/hopper/plan.hpp"

#include "gpu/hopper/pass.hpp"
#include "problem/error.hpp"

namespace fulmen::hopper {

std::unique_ptr<Plan> make_plan(const Problem& problem) {
  if (problem.dtype == FULMEN_FLOAT32) {
    fail(FULMEN_UNSUPPORTED,
         "q, k and v are float32, which only the CPU back end takes. On a GPU, cast them to "
         "bfloat16 or float16");
  }
  const gpu::DeviceProperties& device = gpu::device_properties(problem.device_index);
  if (device.major != 9) {
    fail(FULMEN_UNSUPPORTED, "CUDA device ", device.ordinal, " (", device.name,
         ") has compute capability ", device.major, ".", device.minor,
         ", but the GPU kernels need 9.0 (H100, H200). Tensors on the CPU work everywhere");
  }
  return problem.is_backward() ? make_backward(problem) : make_forward(problem);
}

}  // namespace fulmen::hopper
