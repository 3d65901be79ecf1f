// The front ends' chores, on Python tensors.
#pragma once

#include "compat/job.hpp"
#include "cpu/threads.hpp"
#include "status.hpp"
#include "tensor.hpp"

namespace fulmen::python {

// The first tensor decides the device and the stream.
class Chores {
 public:
  // None is absent.
  compat::Tensor view(nb::handle object, const char* name) {
    if (object.is_none()) return {};
    const auto [data, device, layout] = view_tensor(object, name, exports_);
    if (!has_device_ && device.type == FULMEN_CUDA) stream_ = current_stream(object, device);
    if (has_device_ && device != device_) {
      PyErr_Format(PyExc_ValueError, "%s is not on the device of the other tensors.", name);
      throw nb::python_error();
    }
    has_device_ = true;
    device_ = device;
    return {layout, data};
  }

  // `name` starts the message of a failure.
  template <class Chore>
  void apply(const char* name, const Chore& chore) const {
    fulmen_status status = FULMEN_OK;
    {
      const nb::gil_scoped_release unlocked;
      status = compat::guarded([&] {
        compat::Job job({device_.type, device_.index, cpu::default_threads()},
                        [&](compat::Job& job) { job.apply(chore); });
        job.run(nullptr, stream_);
      });
    }
    if (status == FULMEN_OK) return;
    PyErr_Format(exception_type(status), "%s: %s", name, compat::last_message());
    throw nb::python_error();
  }

 private:
  Exports exports_;
  bool has_device_ = false;
  Device device_{};
  void* stream_ = nullptr;
};

}  // namespace fulmen::python
