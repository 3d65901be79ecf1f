// Loads the CUDA driver, and turns its errors into ours.
#pragma once

#include <string>

#include "gpu/cuda_api.hpp"

namespace fulmen::gpu {

// Loads and initialises the driver at first use. Throws FULMEN_UNAVAILABLE, saying what to install.
const cu::DriverFunctions& driver();

// The newest CUDA that the driver supports, as 1000 * major + 10 * minor, or 0 if there is no
// driver. Does not initialise it.
int driver_version();

// As "12.4".
std::string format_driver_version(int version);

// `action` completes "the CUDA driver failed to".
[[noreturn]] void fail_in_driver(cu::Result result, const std::string& action);

inline void check(cu::Result result, const char* action) {
  if (result != cu::kSuccess) fail_in_driver(result, action);
}

// While any thread captures a stream in the global mode, the driver refuses calls that allocate or
// synchronise, and spoils the capture. This lifts the ban on this thread, for work that is not
// meant to be part of any graph.
class OutsideCapture {
 public:
  OutsideCapture() : changed_(driver_.cuThreadExchangeStreamCaptureMode(&mode_) == cu::kSuccess) {}
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture() {
    if (changed_) driver_.cuThreadExchangeStreamCaptureMode(&mode_);
  }

 private:
  const cu::DriverFunctions& driver_ = driver();
  cu::Enum mode_ = cu::kCaptureModeRelaxed;
  bool changed_;
};

}  // namespace fulmen::gpu
