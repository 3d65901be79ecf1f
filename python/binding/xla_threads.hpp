// Runs the CPU back end on XLA's own threads, so that two pools do not fight for the cores.
#pragma once

#include <cfenv>
#include <cstdint>

#include "xla_api.hpp"

namespace fulmen::python {

// XLA's threads flush subnormal numbers to zero. While this lives, the thread does not.
class DefaultArithmetic {
 public:
  DefaultArithmetic() {
    std::fegetenv(&earlier_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultArithmetic(const DefaultArithmetic&) = delete;
  DefaultArithmetic& operator=(const DefaultArithmetic&) = delete;
  ~DefaultArithmetic() { std::fesetenv(&earlier_); }

 private:
  std::fenv_t earlier_{};
};

// At least 1.
int32_t count_xla_threads(const xla::Frame& frame);

// A fulmen_parallel_for, whose context is the xla::Frame.
void run_on_xla_threads(void* frame, int32_t workers, void (*task)(void*, int32_t),
                        void* task_context);

}  // namespace fulmen::python
