#include "gpu/hopper/plan.hpp"

#include "gpu/hopper/pass.hpp"
#include "problem/error.hpp"

namespace fulmen::hopper {

std::string obstacle(const Problem& problem, const gpu::DeviceProperties& device) {
  const int32_t widest = problem.is_backward() ? 256 : 512;
  if (device.major != 9) {
    return concat("CUDA device ", device.ordinal, " (", device.name, ") has compute capability ",
                  device.major, ".", device.minor, " and the Hopper kernels need 9.0");
  }
  if (problem.dtype == FULMEN_FLOAT32) {
    return "q, k and v are float32 and the Hopper kernels take only float16 and bfloat16";
  }
  if (greater(problem.qk_dim, problem.v_dim) > widest) {
    return concat("the head dims are ", problem.qk_dim, " and ", problem.v_dim,
                  " and the Hopper kernels take at most ", widest);
  }
  return {};
}

std::unique_ptr<Plan> make_plan(const Problem& problem) {
  return problem.is_backward() ? make_backward(problem) : make_forward(problem);
}

}  // namespace fulmen::hopper
