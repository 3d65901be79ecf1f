// Runs tests on whichever CUDA driver the process finds: a real one, or the emulator.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/attention.hpp"
#include "gpu/device.hpp"

namespace fulmen::gpu_test {

// Device memory that starts as a copy of the host's. It needs a gpu::DeviceScope.
class Mirror {
 public:
  // The copy starts `offset` bytes into its allocation, and ends where that does.
  Mirror(void* host, size_t bytes, size_t offset = 0);
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;
  ~Mirror();

  char* data() const { return reinterpret_cast<char*>(allocation_ + offset_); }

  // Waits for the kernels on the default stream.
  void copy_back() const;

 private:
  void* host_;
  size_t bytes_;
  size_t offset_;
  uint64_t allocation_ = 0;
};

// Runs one pass through the C ABI, on copies of the tensors and a workspace full of NaN. Returns
// the back end and kernel that ran, and throws if the library or the device fails.
std::string run(cpu_test::Attention& attention, fulmen_pass pass, int device = 0);

}  // namespace fulmen::gpu_test
