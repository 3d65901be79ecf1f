// Runs problems on whichever CUDA driver the process finds: a real one, or the emulator.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "conformance/attention.hpp"

namespace fulmen::conformance {

bool is_emulated(int device);

// Device memory that starts as a copy of the host's. It needs a gpu::DeviceScope.
//
// On the emulator it ends where its allocation does, so a stray access is a fault. On a real GPU it
// lies between two bands of NaN, so a stray load spoils the result and a stray store is found.
class Mirror {
 public:
  // The copy starts `offset` bytes past a 256-byte boundary.
  Mirror(void* host, size_t bytes, size_t offset = 0, int device = 0);
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;
  ~Mirror();

  char* data() const { return reinterpret_cast<char*>(allocation_ + before_); }

  // Waits for the kernels on the default stream, and throws if they wrote beside the copy.
  void copy_back() const;

 private:
  void* host_;
  size_t bytes_;
  int device_;
  size_t after_;
  size_t before_;
  uint64_t allocation_ = 0;
};

fulmen_problem gpu_problem(const Attention& attention, fulmen_pass pass, int device);

// Calls `kernels`, which launches a pass and waits for it. The copies lie outside.
using Turn = std::function<void(const std::function<void()>& kernels)>;

// Runs one pass through the C ABI, on copies of the tensors and a workspace full of NaN. Returns
// the back end and kernel that ran, and throws if the library or the device fails. The forward pass
// builds the tile map, if the case has one.
std::string run_on_gpu(Attention& attention, fulmen_pass pass, int device = 0,
                       const Turn& turn = {});

}  // namespace fulmen::conformance
