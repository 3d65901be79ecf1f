#include "fmha.hpp"

#include <array>
#include <utility>

#include "fulmen/flashinfer.h"
#include "status.hpp"

namespace fulmen::python {
namespace {

using FmhaCall = fulmen_fmha_call;

constexpr const char* kFirst = "qo_segment_offsets";  // It decides the device.

FmhaCall call_of(const nb::dict& tensors, bool causal, Exports& exports) {
  constexpr std::array<std::pair<const char*, fulmen_tensor FmhaCall::*>, 11> kTensors{
      {{kFirst, &FmhaCall::qo_segment_offsets},
       {"kv_segment_offsets", &FmhaCall::kv_segment_offsets},
       {"work_indptr", &FmhaCall::work_indptr},
       {"qo_tile_indices", &FmhaCall::qo_tile_indices},
       {"head_indices", &FmhaCall::head_indices},
       {"batch_indices", &FmhaCall::batch_indices},
       {"q", &FmhaCall::q},
       {"k", &FmhaCall::k},
       {"v", &FmhaCall::v},
       {"out", &FmhaCall::out},
       {"lse", &FmhaCall::lse}}};
  const Device device = view_tensor(tensors[kFirst], kFirst, exports).device;
  FmhaCall call{};
  call.size = sizeof call;
  call.device = device.type;
  call.device_index = device.index;
  call.causal = causal ? 1 : 0;
  if (device.type == FULMEN_CUDA) call.stream = current_stream(tensors[kFirst], device);
  for (const auto& [name, field] : kTensors) {
    if (!tensors.contains(name)) continue;
    const Tensor tensor = view_tensor(tensors[name], name, exports);
    if (tensor.device != device) {
      PyErr_Format(PyExc_ValueError, "fmha_varlen: %s is not on the device of %s.", name, kFirst);
      throw nb::python_error();
    }
    call.*field = {tensor.layout, tensor.data};
  }
  return call;
}

template <class Function>
void call_unlocked(const Function& function) {
  fulmen_status status = FULMEN_OK;
  {
    const nb::gil_scoped_release unlocked;
    status = function();
  }
  if (status == FULMEN_OK) return;
  PyErr_Format(exception_type(status), "fmha_varlen: %s", fulmen_fmha_last_error());
  throw nb::python_error();
}

}  // namespace

void fmha_varlen_plan(const nb::dict& tensors, int32_t num_qo_heads, bool causal) {
  Exports exports;
  FmhaCall call = call_of(tensors, causal, exports);
  call.num_qo_heads = num_qo_heads;
  call_unlocked([&] { return fulmen_fmha_varlen_plan(&call); });
}

void fmha_varlen(const nb::dict& tensors, bool causal, double score_scale, double output_scale,
                 bool may_overwrite, int32_t threads, nb::handle allocate) {
  Exports exports;
  FmhaCall call = call_of(tensors, causal, exports);
  call.sm_scale = score_scale;
  call.v_scale = output_scale;
  call.q_scale = call.k_scale = call.o_scale = 1;
  call.may_overwrite = may_overwrite ? 1 : 0;
  call.threads = call.device == FULMEN_CPU ? threads : 0;
  call_unlocked([&] { return fulmen_fmha_varlen_workspace_bytes(&call, &call.workspace_bytes); });
  const nb::object workspace =
      allocate(tensors[kFirst], call.workspace_bytes / sizeof(int32_t) + 1);
  call.workspace = view_tensor(workspace, "workspace", exports).data;
  call_unlocked([&] { return fulmen_fmha_varlen(&call); });
}

}  // namespace fulmen::python
