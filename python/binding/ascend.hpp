// Ascend's dropout generator for Python. _core.pyi describes the arguments.
#pragma once

#include "tensor.hpp"

namespace fulmen::python {

void draw_ascend_bits(nb::handle bits, uint64_t seed, uint64_t first_counter, uint32_t level);

}  // namespace fulmen::python
