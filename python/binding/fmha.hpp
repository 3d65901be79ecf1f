// flashinfer.h for Python. _core.pyi describes the arguments.
#pragma once

#include "tensor.hpp"

namespace fulmen::python {

void fmha_varlen_plan(const nb::dict& tensors, int32_t num_qo_heads, bool causal);

void fmha_varlen(const nb::dict& tensors, bool causal, double score_scale, double output_scale,
                 bool may_overwrite, int32_t threads, nb::handle allocate);

}  // namespace fulmen::python
