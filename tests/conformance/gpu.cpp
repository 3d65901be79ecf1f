#include "conformance/gpu.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "fulmen/fulmen.hpp"
#include "gpu/device.hpp"
#include "gpu/driver.hpp"
#include "gpu/system.hpp"
#include "problem/error.hpp"

namespace fulmen::conformance {
namespace {

constexpr uint8_t kPoison = 0xff;
constexpr size_t kGuardBytes = 8192;

// For the functions that the library itself has no use for.
template <class... Arguments>
gpu::cu::Result call_driver(const char* name, Arguments... arguments) {
  static void* const library = gpu::open_library("libcuda.so.1");
  gpu::cu::Result (*function)(Arguments...) = nullptr;
  return gpu::find_symbol(library, name, function) ? function(arguments...)
                                                   : gpu::cu::kNotInitialized;
}

uint64_t allocate(size_t bytes) {
  uint64_t address = 0;
  gpu::check(gpu::driver().cuMemAlloc_v2(&address, bytes), "allocate");
  return address;
}

// A real driver takes longer to allocate and free than the kernels take to run.
class Pool {
 public:
  uint64_t take(int device, size_t bytes) {
    const std::lock_guard lock(mutex_);
    const auto spare = spares_.extract({device, std::bit_ceil(bytes)});
    return spare.empty() ? allocate(std::bit_ceil(bytes)) : spare.mapped();
  }

  void give_back(int device, size_t bytes, uint64_t address) {
    const std::lock_guard lock(mutex_);
    spares_.emplace(std::pair(device, std::bit_ceil(bytes)), address);
  }

 private:
  std::mutex mutex_;
  std::multimap<std::pair<int, size_t>, uint64_t> spares_;
} pool;

// Moves a tensor to the device: just the bytes from its first element to its last, and as far off a
// 16-byte boundary as they were.
char* move(const fulmen_layout& layout, char* pointer, int device, std::list<Mirror>& mirrors) {
  if (pointer == nullptr) return nullptr;
  const int64_t bits = bits_of_type(layout.dtype);
  int64_t begin = 0;
  int64_t end = bits;
  for (int axis = 0; axis < layout.rank; ++axis) {
    if (layout.shape[axis] == 0) return nullptr;
    const int64_t reach = (layout.shape[axis] - 1) * layout.strides[axis] * bits;
    (reach < 0 ? begin : end) += reach;
  }
  const int64_t below = (7 - begin) / 8;
  const size_t offset = reinterpret_cast<uintptr_t>(pointer - below) % 16;
  return mirrors.emplace_back(pointer - below, below + (end + 7) / 8, offset, device).data() +
         below;
}

// Calls the library with copies of all that the arguments point to, and waits for the device.
// Returns the status word.
int32_t call_with_copies(const fulmen_problem& problem, fulmen_arguments a, const Turn& turn,
                         const std::function<void(const fulmen_arguments&)>& call) {
  const int device = problem.device_index;
  std::list<Mirror> mirrors;
  for (const Field& field : fields()) {
    const bool is_of_v = field.array == &Attention::v || field.array == &Attention::v_slot_scales;
    if (is_of_v && problem.v_in_k != 0) continue;
    field.point(a, move(problem.*field.layout, field.pointer(a), device, mirrors));
  }
  if (problem.v_in_k != 0) a.v = a.k, a.v_slot_scales = a.k_slot_scales;
  if (a.tile_map_bytes > 0) {
    a.tile_map = mirrors.emplace_back(a.tile_map, a.tile_map_bytes, 16, device).data();
  }
  int32_t status = 0;
  a.status =
      reinterpret_cast<int32_t*>(mirrors.emplace_back(&status, sizeof status, 0, device).data());
  std::vector<uint8_t> workspace(a.workspace_bytes, kPoison);
  if (!workspace.empty()) {
    a.workspace = mirrors.emplace_back(workspace.data(), workspace.size(), 3, device).data();
  }
  const auto kernels = [&] {
    call(a);
    gpu::check(gpu::driver().cuStreamSynchronize(nullptr), "run the kernels");
  };
  turn ? turn(kernels) : kernels();
  for (const Mirror& mirror : mirrors) mirror.copy_back();
  return status;
}

void expect_status(Attention& attention, int32_t status) {
  attention.status = status;
  if (status != 0 && attention.c.cache.fault == Fault::kNone) {
    throw std::runtime_error(concat("the status word is ", status));
  }
}

void build_tile_map(Attention& attention, int device, const Turn& turn) {
  fulmen_problem problem = attention.map_problem();
  problem.device = FULMEN_CUDA;
  problem.device_index = device;
  const Plan plan(problem);
  attention.tile_map.assign(plan.tile_map_bytes(), 0xa5);
  const auto build = [&](const fulmen_arguments& copies) { plan.build_tile_map(copies); };
  expect_status(attention, call_with_copies(problem, attention.map_arguments(), turn, build));
}

}  // namespace

bool is_emulated(int device) { return gpu::device_properties(device).name.starts_with("Emulator"); }

Mirror::Mirror(void* host, size_t bytes, size_t offset, int device)
    : host_(host),
      bytes_(bytes),
      device_(device),
      after_(is_emulated(device) ? 0 : kGuardBytes),
      before_(after_ + offset) {
  std::vector<uint8_t> all(before_ + bytes + after_, kPoison);
  std::memcpy(all.data() + before_, host, bytes);
  allocation_ = after_ == 0 ? allocate(all.size()) : pool.take(device, all.size());
  gpu::check(call_driver("cuMemcpyHtoD_v2", allocation_, all.data(), all.size()), "copy in");
}

Mirror::~Mirror() {
  if (after_ == 0) {
    call_driver("cuMemFree_v2", allocation_);
  } else {
    pool.give_back(device_, before_ + bytes_ + after_, allocation_);
  }
}

void Mirror::copy_back() const {
  std::vector<uint8_t> all(before_ + bytes_ + after_);
  gpu::check(call_driver("cuMemcpyDtoH_v2", all.data(), allocation_, all.size()), "copy out");
  std::memcpy(host_, all.data() + before_, bytes_);
  const auto is_intact = [](const uint8_t* band, size_t bytes) {
    return std::all_of(band, band + bytes, [](uint8_t byte) { return byte == kPoison; });
  };
  if (!is_intact(all.data(), before_) || !is_intact(all.data() + before_ + bytes_, after_)) {
    throw std::runtime_error(concat("a kernel wrote beside a buffer of ", bytes_, " bytes"));
  }
}

fulmen_problem gpu_problem(const Attention& attention, fulmen_pass pass, int device) {
  fulmen_problem problem = attention.problem(pass);
  problem.device = FULMEN_CUDA;
  problem.device_index = device;
  if (const int used = attention.c.used_multiprocessors; used != 0) {
    problem.free_multiprocessors = gpu::device_properties(device).multiprocessors - used;
  }
  return problem;
}

std::string run_on_gpu(Attention& attention, fulmen_pass pass, int device, const Turn& turn) {
  const gpu::DeviceScope scope(device);
  const fulmen_problem p = gpu_problem(attention, pass, device);
  const Plan plan(p);
  if (pass == FULMEN_FORWARD && attention.c.has_tile_map) build_tile_map(attention, device, turn);
  fulmen_arguments a = attention.arguments(pass);
  a.workspace_bytes = plan.workspace_bytes();
  const auto launch = [&](const fulmen_arguments& copies) { plan.run(copies); };
  expect_status(attention, call_with_copies(p, a, turn, launch));

  const fulmen_plan_info info = plan.describe();
  return concat(info.backend, " ", info.kernel);
}

}  // namespace fulmen::conformance
