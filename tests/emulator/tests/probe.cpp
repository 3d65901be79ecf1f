#include "tests/probe.hpp"

#include "problem/error.hpp"

namespace fulmen::gpu_test {
namespace {

struct Parameters {
  TensorMap map;
  void* data;
};

std::string source_of(const Probe& probe) {
  return concat(R"(
#include "ptx/cluster.cuh"
#include "ptx/global.cuh"
#include "ptx/math.cuh"
#include "ptx/mma_sync.cuh"
#include "ptx/tma.cuh"
#include "ptx/warp.cuh"
#include "ptx/wgmma.cuh"
namespace fulmen::ptx {
struct Parameters { TensorMap map; uint32_t* data; };
struct Shared { uint32_t words[)",
                Probe::kSharedWords, R"(]; Barrier barriers[2]; };
extern "C" __global__ __launch_bounds__()",
                probe.threads, R"(, 1) void probe(const __grid_constant__ Parameters p) {
  const TensorMap& map = p.map;
  uint32_t* data = p.data;
  float* floats = reinterpret_cast<float*>(data);
  uint32_t* words = dynamic_shared<Shared>().words;
  Barrier* barriers = dynamic_shared<Shared>().barriers;
  const uint32_t address = shared_address(words);
  const int t = threadIdx.x;
  if (t == 0) initialize(barriers[0], 1), initialize(barriers[1], 1);
  publish_barriers();
#line 1 "body"
)",
                probe.body, "\n}}\n");
}

}  // namespace

Words Probe::run(Words data) const {
  const gpu::DeviceScope scope(0);
  gpu::Kernel kernel = gpu::load_kernel(scope, {"probe", source_of(*this), "sm_90a"}, "probe",
                                        threads, 4 * kSharedWords + 1024);
  kernel.cluster_blocks = cluster_blocks;
  const conformance::Mirror mirror(data.data(), data.size() * sizeof(uint32_t));
  Parameters parameters{.data = mirror.data()};
  if (std::optional<gpu::TensorMapShape> shape = map) {
    shape->data = mirror.data();
    parameters.map = gpu::encode_tensor_map(*shape);
  }
  gpu::launch(kernel, blocks, nullptr, &parameters, start);
  mirror.copy_back();
  return data;
}

}  // namespace fulmen::gpu_test
