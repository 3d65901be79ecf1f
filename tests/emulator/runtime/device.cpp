// The emulator's side of the stand-in driver: its devices, their memory, and launches that run.
#include "stand_in/device.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <mutex>
#include <sstream>

#include "gpu/system.hpp"
#include "runtime/grid.hpp"
#include "runtime/tensor_map.hpp"

namespace {

using fulmen::gpu::environment;
using stand_in::Result;

constexpr Result kInvalidValue = 1;

std::mutex machine;  // Guards all of the emulator's state.

// Each is compute capability, shared bytes of a block, and multiprocessors.
constexpr const char* kDefaultDevices = "90:232448:3,80:166912:3,86:101376:2";

std::vector<stand_in::Properties> parse_devices(const std::string& setting) {
  std::vector<stand_in::Properties> found;
  std::istringstream list(setting);
  for (std::string text; std::getline(list, text, ',');) {
    int capability = 0;
    int shared_bytes = 0;
    int count = 0;
    char rest = 0;
    if (std::sscanf(text.c_str(), "%d:%d:%d%c", &capability, &shared_bytes, &count, &rest) != 3 ||
        std::min({capability, shared_bytes, count}) < 1) {
      throw std::runtime_error("FULMEN_EMULATOR_DEVICES holds '" + text + "', but its form is " +
                               kDefaultDevices);
    }
    found.push_back({"Emulator", capability / 10, capability % 10, count, shared_bytes});
  }
  return found;
}

uint32_t seed() {
  const std::string setting = environment("FULMEN_EMULATOR_SEED");
  if (setting.find_first_not_of("0123456789") != std::string::npos || setting.size() > 9) {
    throw std::runtime_error("FULMEN_EMULATOR_SEED is '" + setting + "', not a number below 10^9");
  }
  return setting.empty() ? 0 : std::stoul(setting);
}

Result copy(void* to, const void* from, size_t bytes, uint64_t on_device) {
  const std::lock_guard lock(machine);
  if (!emulator::is_allocated(on_device, bytes)) return kInvalidValue;
  std::memcpy(to, from, bytes);
  return 0;
}

}  // namespace

namespace stand_in {

const std::vector<Properties>& devices() {
  static const std::vector<Properties> all = [] {
    const std::string setting = environment("FULMEN_EMULATOR_DEVICES");
    return parse_devices(setting.empty() ? kDefaultDevices : setting);
  }();
  return all;
}

void* load_code(const void* image) { return new emulator::Module(static_cast<const char*>(image)); }

const void* find_kernel(void* code, const char* name) {
  return static_cast<emulator::Module*>(code)->find(name);
}

// A launch has ended when it returns.
void run_kernel(const void* kernel, const Launch& launch, const void* parameters) {
  if (launch.threads % emulator::kLanes != 0) {
    throw std::runtime_error("the emulator runs only whole warps");
  }
  const Properties& device = devices()[launch.device];
  const bool two_fit = 2 * static_cast<int>(launch.shared_bytes) <= device.shared_bytes;
  const std::lock_guard lock(machine);
  emulator::Grid({.kernel = *static_cast<const emulator::Kernel*>(kernel),
                  .parameters = parameters,
                  .blocks = launch.blocks,
                  .threads = launch.threads,
                  .shared_bytes = launch.shared_bytes,
                  .early = launch.early,
                  .cluster_blocks = launch.cluster_blocks,
                  .resident_blocks = device.multiprocessors * (two_fit ? 2U : 1U),
                  .seed = seed()})
      .run();
}

fulmen::TensorMap encode(void* data, uint32_t rank, const uint64_t* extents,
                         const uint64_t* stride_bytes, const uint32_t* box) {
  emulator::TensorMapFields fields{.data = reinterpret_cast<uintptr_t>(data),
                                   .mark = emulator::TensorMapFields::kMark,
                                   .rank = rank};
  for (size_t axis = 0; axis < rank; ++axis) {
    fields.extents.at(axis) = extents[axis];
    fields.stride_bytes.at(axis) = axis == 0 ? 2 : stride_bytes[axis - 1];
    fields.box.at(axis) = box[axis];
  }
  fulmen::TensorMap map{};
  static_assert(sizeof(fields) <= sizeof(map));
  std::memcpy(&map, &fields, sizeof(fields));
  return map;
}

void* allocate(size_t bytes) {
  const std::lock_guard lock(machine);
  return emulator::allocate(bytes);
}

}  // namespace stand_in

// Only tests call these.
#pragma GCC visibility push(default)
extern "C" {

Result cuMemFree_v2(uint64_t address) {
  const std::lock_guard lock(machine);
  return emulator::release(reinterpret_cast<void*>(address)) ? 0 : kInvalidValue;
}

Result cuMemcpyHtoD_v2(uint64_t to, const void* from, size_t bytes) {
  return copy(reinterpret_cast<void*>(to), from, bytes, to);
}

Result cuMemcpyDtoH_v2(void* to, uint64_t from, size_t bytes) {
  return copy(to, reinterpret_cast<void*>(from), bytes, from);
}

// Paddle's libraries call these. Every launch has ended when it returns, so streams do not matter.
Result cuCtxGetDevice(int* device) {
  *device = stand_in_current_device();
  return *device == stand_in::kNoContext ? kInvalidValue : 0;
}

Result cuMemPoolCreate(void** pool, const void* /*properties*/) {
  *pool = &machine;
  return 0;
}

Result cuMemPoolSetAttribute(void* /*pool*/, int /*attribute*/, void* /*value*/) { return 0; }

Result cuMemAllocFromPoolAsync(uint64_t* address, size_t bytes, void* /*pool*/, void* /*stream*/) {
  *address = reinterpret_cast<uintptr_t>(stand_in::allocate(bytes));
  return 0;
}

Result cuMemFreeAsync(uint64_t address, void* /*stream*/) { return cuMemFree_v2(address); }

Result cuMemcpyDtoHAsync_v2(void* to, uint64_t from, size_t bytes, void* /*stream*/) {
  return cuMemcpyDtoH_v2(to, from, bytes);
}
}
#pragma GCC visibility pop
