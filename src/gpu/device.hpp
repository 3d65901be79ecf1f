// A CUDA device, as the GPU back ends use it. Every function is thread-safe.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "common/tensor_map.h"
#include "gpu/compiler.hpp"

namespace fulmen::gpu {

struct DeviceProperties {
  int32_t ordinal;
  std::string name;
  int32_t major;  // Compute capability.
  int32_t minor;
  int32_t multiprocessors;
  int32_t shared_bytes;  // The most that one block can have.
};

// Loads the driver at first use. Creates no context. The result lives as long as the process.
const DeviceProperties& device_properties(int32_t ordinal);

// An ordinal that stands for any GPU of this compute capability, as 90. It needs no driver, and
// loading a kernel for it only fills the disk cache.
int32_t absent_device(int32_t capability);
inline bool is_absent(int32_t ordinal) { return ordinal < 0; }

// Makes the device's primary context current on this thread, and puts back what was there before.
// The functions below need one.
class DeviceScope {
 public:
  explicit DeviceScope(int32_t ordinal);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

  int32_t ordinal() const { return ordinal_; }

 private:
  int32_t ordinal_;
  bool pushed_ = false;
};

// A loaded kernel. It stays loaded as long as the process lives.
struct Kernel {
  void* function = nullptr;
  uint32_t threads = 0;
  uint32_t shared_bytes = 0;
  uint32_t cluster_blocks = 1;  // It must divide a launch's blocks.
};

// Compiles and loads each program once for each device. Different programs compile concurrently.
// It may be called while a stream is being captured.
Kernel load_kernel(const DeviceScope& scope, const Program& program, const char* entry,
                   uint32_t threads, uint32_t shared_bytes);

// Whether a kernel may start before the one ahead of it in the stream has ended. Such a kernel
// calls ptx::wait_for_earlier_kernels() before it touches global memory.
enum class Start { kInOrder, kEarly };

// Every kernel takes one struct, by value.
void launch(const Kernel& kernel, uint32_t blocks, void* stream, const void* parameters,
            Start start = Start::kInOrder);

// A tensor of 16-bit elements, moved in boxes whose rows are 128 bytes and swizzled. Axis 0 is
// contiguous. Loads give zeros outside the extents, and stores are clipped to them.
struct TensorMapShape {
  const void* data;
  uint32_t rank;
  std::array<uint64_t, 5> extents;
  std::array<uint64_t, 4> stride_bytes;  // Of axes 1 and up.
  std::array<uint32_t, 5> box;
};

TensorMap encode_tensor_map(const TensorMapShape& shape);

// Two for each block of a decode kernel.
constexpr uint32_t kCounterWords = 512;

// Device words that are zero whenever a kernel on `stream` starts, provided that every kernel
// leaves them so. Each stream, and each stream of each captured graph, has its own.
uint32_t* stream_counters(const DeviceScope& scope, void* stream);

// Sets aside the memory that stream_counters() hands out, so that a later run allocates nothing.
void reserve_counters(const DeviceScope& scope);

// "name: value" lines for fulmen_system_report. What is missing is reported, not thrown.
std::string report();

}  // namespace fulmen::gpu
