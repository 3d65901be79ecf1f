#include "ascend.hpp"

#include "compat/job.hpp"
#include "status.hpp"

namespace fulmen::python {

void draw_ascend_bits(nb::handle bits, uint64_t seed, uint64_t first_counter, uint32_t level) {
  Exports exports;
  const auto [data, device, layout] = view_tensor(bits, "bits", exports);
  if (layout.dtype != kBytes || layout.rank != 1 || layout.strides[0] != 1 ||
      reinterpret_cast<uintptr_t>(data) % sizeof(uint16_t) != 0) {
    throw nb::value_error("bits must be a compact row of uint8, at an even address.");
  }
  const compat::DrawKept draw{static_cast<uint16_t*>(data), layout.shape[0] / 2, seed,
                              first_counter, level};
  const compat::Device place{device.type, device.index};
  void* stream = device.type == FULMEN_CUDA ? current_stream(bits, device) : nullptr;
  fulmen_status status = FULMEN_OK;
  {
    const nb::gil_scoped_release unlocked;
    status = compat::guarded([&] {
      compat::Job(place, [&](compat::Job& job) { job.apply(draw); }).run(nullptr, stream);
    });
  }
  if (status == FULMEN_OK) return;
  PyErr_Format(exception_type(status), "dropout: %s", compat::last_message());
  throw nb::python_error();
}

}  // namespace fulmen::python
