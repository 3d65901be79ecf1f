// Devices, their contexts, and what this machine has.
#include "gpu/device.hpp"

#include <array>
#include <atomic>
#include <vector>

#include "gpu/cache.hpp"
#include "gpu/driver.hpp"
#include "gpu/nvrtc.hpp"
#include "problem/error.hpp"

namespace fulmen::gpu {
namespace {

struct Device {
  int handle = 0;
  DeviceProperties properties;
  std::atomic<cu::Handle> context = nullptr;
};

DeviceProperties read_properties(int32_t ordinal, int handle) {
  const auto attribute = [&](cu::Enum which) {
    int value = 0;
    check(driver().cuDeviceGetAttribute(&value, which, handle), "describe a device");
    return value;
  };
  std::array<char, 256> name{};
  check(driver().cuDeviceGetName(name.data(), name.size() - 1, handle), "name a device");
  return {.ordinal = ordinal,
          .name = name.data(),
          .major = attribute(cu::kDeviceMajor),
          .minor = attribute(cu::kDeviceMinor),
          .multiprocessors = attribute(cu::kDeviceMultiprocessors),
          .shared_bytes = attribute(cu::kDeviceSharedBytesOptIn)};
}

std::vector<Device> find_devices() {
  int count = 0;
  check(driver().cuDeviceGetCount(&count), "count the devices");
  std::vector<Device> found(count);
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    Device& device = found[ordinal];
    check(driver().cuDeviceGet(&device.handle, ordinal), "find a device");
    device.properties = read_properties(ordinal, device.handle);
  }
  return found;
}

// Like all of the runtime's state it is never destroyed, since other threads may run during exit.
std::vector<Device>& devices() {
  static auto* const all = new std::vector<Device>(find_devices());
  return *all;
}

Device& device_at(int32_t ordinal) {
  std::vector<Device>& all = devices();
  if (static_cast<size_t>(ordinal) >= all.size()) {
    fail(FULMEN_UNAVAILABLE, "device_index is ", ordinal, ", but the number of CUDA devices is ",
         all.size(), ".");
  }
  return all[ordinal];
}

// Threads that race here are given the same context, and it is never released.
cu::Handle primary_context(Device& device) {
  cu::Handle context = device.context.load(std::memory_order_acquire);
  if (context == nullptr) {
    const OutsideCapture outside;
    check(driver().cuDevicePrimaryCtxRetain(&context, device.handle), "create a context");
    device.context.store(context, std::memory_order_release);
  }
  return context;
}

std::string report_driver() {
  std::string lines;
  for (const Device& device : devices()) {
    const DeviceProperties& p = device.properties;
    lines += concat("gpu ", p.ordinal, ": ", p.name, ", sm_", p.major, p.minor, ", ",
                    p.multiprocessors, " multiprocessors\n");
  }
  return concat("driver: CUDA ", format_driver_version(driver_version()), "\n", lines);
}

std::string report_nvrtc() {
  const Nvrtc& found = nvrtc();
  return concat("nvrtc: ", found.major, ".", found.minor, " at ", found.path, "\n");
}

std::string report_or_reason(const char* name, std::string (*part)()) {
  try {
    return part();
  } catch (const Failure& failure) {
    return concat(name, ": none; ", failure.what(), "\n");
  }
}

}  // namespace

const DeviceProperties& device_properties(int32_t ordinal) { return device_at(ordinal).properties; }

DeviceScope::DeviceScope(int32_t ordinal) : ordinal_(ordinal) {
  const cu::Handle wanted = primary_context(device_at(ordinal));
  cu::Handle current = nullptr;
  check(driver().cuCtxGetCurrent(&current), "find the current context");
  if (current == wanted) return;
  check(driver().cuCtxPushCurrent_v2(wanted), "make a context current");
  pushed_ = true;
}

DeviceScope::~DeviceScope() {
  cu::Handle popped = nullptr;
  if (pushed_) driver().cuCtxPopCurrent_v2(&popped);
}

std::string report() {
  return concat(report_or_reason("driver", report_driver), report_or_reason("nvrtc", report_nvrtc),
                "kernel cache: ", DiskCache::from_environment().describe(), "\n");
}

}  // namespace fulmen::gpu
