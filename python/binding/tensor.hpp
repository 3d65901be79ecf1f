// Python tensors, seen without a copy through DLPack.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <vector>

#include "fulmen/fulmen.h"

namespace fulmen::python {

namespace nb = nanobind;

struct Device {
  int32_t type;  // A fulmen_device.
  int32_t index;

  bool operator==(const Device&) const = default;
};

// The dtype of a uint8 tensor, until the problem says whether it holds 8-bit floats or bits.
constexpr int32_t kBytes = -1;

struct Tensor {
  void* data;
  Device device;
  fulmen_layout layout;
};

// Keeps alive the exports of arrays whose type has no DLPack exchange table.
using Exports = std::vector<nb::ndarray<nb::ro>>;

// The data is valid as long as `object` and `exports` are. `name` is for error messages.
Tensor view_tensor(nb::handle object, const char* name, Exports& exports);

// The stream on which the framework of `object`, a CUDA tensor, now queues work for its device.
void* current_stream(nb::handle object, Device device);

}  // namespace fulmen::python
