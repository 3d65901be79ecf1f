// What XLA calls to run a pass. They run on its threads, without the GIL.
#pragma once

#include "xla_api.hpp"

namespace fulmen::python {

xla::Error* handle_on_cpu(xla::Frame* frame) noexcept;

// It serves two stages: one loads the kernels, and the other queues them on XLA's stream.
xla::Error* handle_on_gpu(xla::Frame* frame) noexcept;

}  // namespace fulmen::python
