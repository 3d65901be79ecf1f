#include "gpu/hopper/plan.hpp"

#include "gpu/hopper/pass.hpp"
#include "gpu/hopper/wide.hpp"
#include "hopper/wide_parameters.h"
#include "problem/error.hpp"

namespace fulmen::hopper {

std::string obstacle(const Problem& problem, const gpu::DeviceProperties& device) {
  if (device.major != 9) {
    return concat("CUDA device ", device.ordinal, " (", device.name, ") has compute capability ",
                  device.major, ".", device.minor, " and the Hopper kernels need 9.0");
  }
  if (problem.dtype == FULMEN_FLOAT32) {
    return "q, k and v are float32 and the Hopper kernels take only float16 and bfloat16";
  }
  if (greater(problem.qk_dim, problem.v_dim) > kWideDim) {
    return concat("the head dims are ", problem.qk_dim, " and ", problem.v_dim,
                  " and the Hopper kernels take at most ", kWideDim);
  }
  if (problem.has_entry_lengths() && !maps_reach_entries(problem)) {
    return "a tensor with lengths spans more than 2^30 rows and the Hopper kernels take no more";
  }
  return {};
}

std::unique_ptr<Plan> make_plan(const Problem& problem) {
  if (!problem.is_backward()) return make_forward(problem);
  const bool is_wide = greater(problem.qk_dim, problem.v_dim) > 256;
  return is_wide ? make_wide_backward(problem) : make_backward(problem);
}

}  // namespace fulmen::hopper
