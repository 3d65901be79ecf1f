#include "tests/gpu.hpp"

#include <cstring>
#include <list>
#include <memory>
#include <stdexcept>

#include "gpu/driver.hpp"
#include "gpu/system.hpp"
#include "problem/error.hpp"

// The CPU's harness instantiates this suite, of which no test is linked here.
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(EveryIsa);

namespace fulmen::gpu_test {
namespace {

// For the functions that the library itself has no use for.
template <class... Arguments>
gpu::cu::Result call_driver(const char* name, Arguments... arguments) {
  gpu::cu::Result (*function)(Arguments...) = nullptr;
  const bool found = gpu::find_symbol(gpu::open_library("libcuda.so.1"), name, function);
  return found ? function(arguments...) : gpu::cu::kNotInitialized;
}

void check(fulmen_status status) {
  if (status != FULMEN_OK) throw std::runtime_error(fulmen_last_error());
}

// Moves a tensor to the device: just the bytes from its first element to its last, and as far off a
// 16-byte boundary as they were.
template <class T>
void move(fulmen_layout& layout, T*& pointer, std::list<Mirror>& mirrors) {
  if (pointer == nullptr) return;
  const int64_t element = layout.dtype == FULMEN_FLOAT16 || layout.dtype == FULMEN_BFLOAT16 ? 2 : 4;
  int64_t begin = 0;
  int64_t end = element;
  for (int axis = 0; axis < layout.rank; ++axis) {
    if (layout.shape[axis] == 0) return;
    const int64_t reach = (layout.shape[axis] - 1) * layout.strides[axis] * element;
    (reach < 0 ? begin : end) += reach;
  }
  const auto origin = reinterpret_cast<uintptr_t>(pointer);
  if (origin % 16 == 0) layout.unaligned = 0;
  mirrors.emplace_back(reinterpret_cast<void*>(origin + begin), end - begin, (origin + begin) % 16);
  pointer = reinterpret_cast<T*>(mirrors.back().data() - begin);
}

}  // namespace

Mirror::Mirror(void* host, size_t bytes, size_t offset)
    : host_(host), bytes_(bytes), offset_(offset) {
  gpu::check(gpu::driver().cuMemAlloc_v2(&allocation_, offset + bytes), "allocate");
  gpu::check(call_driver("cuMemcpyHtoD_v2", allocation_ + offset, host, bytes), "copy in");
}

Mirror::~Mirror() { call_driver("cuMemFree_v2", allocation_); }

void Mirror::copy_back() const {
  gpu::check(call_driver("cuMemcpyDtoH_v2", host_, allocation_ + offset_, bytes_), "copy out");
}

std::string run(cpu_test::Attention& attention, fulmen_pass pass, int device) {
  const gpu::DeviceScope scope(device);
  fulmen_problem p = attention.problem(pass);
  fulmen_arguments a = attention.arguments(pass);
  p.device = FULMEN_CUDA;
  p.device_index = device;
  std::list<Mirror> mirrors;
  move(p.q, a.q, mirrors);
  move(p.k, a.k, mirrors);
  move(p.v, a.v, mirrors);
  move(p.out, a.out, mirrors);
  move(p.lse, a.lse, mirrors);
  move(p.row_max, a.row_max, mirrors);
  move(p.row_sum, a.row_sum, mirrors);
  move(p.dout, a.dout, mirrors);
  move(p.dlse, a.dlse, mirrors);
  move(p.dq, a.dq, mirrors);
  move(p.dk, a.dk, mirrors);
  move(p.dv, a.dv, mirrors);
  move(p.q_offsets, a.q_offsets, mirrors);
  move(p.k_offsets, a.k_offsets, mirrors);
  move(p.q_lengths, a.q_lengths, mirrors);
  move(p.k_lengths, a.k_lengths, mirrors);
  move(p.key_ranges, a.key_ranges, mirrors);

  fulmen_plan* plan = nullptr;
  check(fulmen_plan_create(&p, &plan));
  const std::unique_ptr<fulmen_plan, void (*)(fulmen_plan*)> owner(plan, fulmen_plan_destroy);
  check(fulmen_plan_workspace_bytes(plan, &a.workspace_bytes));
  std::vector<uint8_t> workspace(a.workspace_bytes, 0xff);
  if (!workspace.empty()) {
    a.workspace = mirrors.emplace_back(workspace.data(), workspace.size(), 3).data();
  }
  check(fulmen_plan_run(plan, &a));
  for (const Mirror& mirror : mirrors) mirror.copy_back();

  fulmen_plan_info info{.size = sizeof(info)};
  check(fulmen_plan_describe(plan, &info));
  return concat(info.backend, " ", info.kernel);
}

}  // namespace fulmen::gpu_test
