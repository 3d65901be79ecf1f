// A handler for XLA's CPU runtime that plays its GPU runtime: it moves the buffers to an emulated
// device, and takes Fulmen's GPU handler through its two stages on a stream of that device.
#if __has_include("xla/ffi/api/c_api.h")

#include <mutex>
#include <span>
#include <vector>

#include "stand_in/driver.hpp"
#include "xla/ffi/api/c_api.h"

extern "C" {
int cuMemFree_v2(uint64_t address);
int cuMemcpyHtoD_v2(uint64_t to, const void* from, size_t bytes);
int cuMemcpyDtoH_v2(void* to, uint64_t from, size_t bytes);

XLA_FFI_Handler* gpu_handler = nullptr;
int32_t ordinal = 0;
}

namespace {

namespace cu = fulmen::gpu::cu;

std::mutex mutex;
stand_in::Stream stream{.id = 7};

size_t bytes_of(const XLA_FFI_Buffer& buffer) {
  const XLA_FFI_DataType type = buffer.dtype;
  const bool has_two = type == XLA_FFI_DataType_F16 || type == XLA_FFI_DataType_BF16;
  const bool has_four =
      type == XLA_FFI_DataType_F32 || type == XLA_FFI_DataType_S32 || type == XLA_FFI_DataType_U32;
  size_t bytes = has_four ? 4 : has_two ? 2 : 1;
  for (const int64_t extent : std::span(buffer.dims, buffer.rank)) bytes *= extent;
  return bytes;
}

// Results start as NaN.
class OnDevice {
 public:
  OnDevice(void** buffers, int64_t count, bool are_results)
      : host_(buffers, count), are_results_(are_results) {
    cu::Handle context = nullptr;
    cu::cuDevicePrimaryCtxRetain(&context, ordinal);
    cu::cuCtxPushCurrent_v2(context);
    copies_.reserve(count);
    for (void* item : host_) {
      XLA_FFI_Buffer& copy = copies_.emplace_back(*static_cast<XLA_FFI_Buffer*>(item));
      uint64_t address = 0;
      cu::cuMemAlloc_v2(&address, bytes_of(copy));
      if (!are_results) cuMemcpyHtoD_v2(address, copy.data, bytes_of(copy));
      copy.data = reinterpret_cast<void*>(address);
      items_.push_back(&copy);
    }
    cu::cuCtxPopCurrent_v2(&context);
  }

  ~OnDevice() {
    for (size_t n = 0; n < copies_.size(); ++n) {
      const auto address = reinterpret_cast<uint64_t>(copies_[n].data);
      void* home = static_cast<XLA_FFI_Buffer*>(host_[n])->data;
      if (are_results_) cuMemcpyDtoH_v2(home, address, bytes_of(copies_[n]));
      cuMemFree_v2(address);
    }
  }

  void** items() { return items_.data(); }

 private:
  std::span<void*> host_;
  bool are_results_;
  std::vector<XLA_FFI_Buffer> copies_;
  std::vector<void*> items_;
};

XLA_FFI_Error* complain(const XLA_FFI_Api& api, const char* message) {
  XLA_FFI_Error_Create_Args error{sizeof error, nullptr, message, XLA_FFI_Error_Code_INTERNAL};
  return api.XLA_FFI_Error_Create(&error);
}

}  // namespace

extern "C" XLA_FFI_Error* bridge(XLA_FFI_CallFrame* given) {
  if (given->extension_start != nullptr) return gpu_handler(given);
  const std::lock_guard lock(mutex);
  stream.device = ordinal;
  XLA_FFI_Api api = *given->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* query) -> XLA_FFI_Error* {
    query->stream = &stream;
    return nullptr;
  };
  api.XLA_FFI_DeviceOrdinal_Get = [](XLA_FFI_DeviceOrdinal_Get_Args* query) -> XLA_FFI_Error* {
    query->device_ordinal = ordinal;
    return nullptr;
  };
  OnDevice operands(given->args.args, given->args.size, false);
  OnDevice results(given->rets.rets, given->rets.size, true);
  XLA_FFI_CallFrame frame = *given;
  frame.api = &api;
  frame.args.args = operands.items();
  frame.rets.rets = results.items();

  stand_in::State& state = *stand_in_state();
  state.launches.clear();
  frame.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  if (XLA_FFI_Error* error = gpu_handler(&frame)) return error;
  if (!state.launches.empty()) return complain(api, "the first stage launched a kernel");

  const auto slow_calls = [&] {
    return state.modules_loaded + state.allocations + state.synchronisations;
  };
  const int before = slow_calls();
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  if (XLA_FFI_Error* error = gpu_handler(&frame)) return error;
  if (slow_calls() != before) return complain(api, "the second stage loaded, allocated or waited");
  for (const stand_in::Launch& launch : state.launches) {
    if (launch.stream != &stream) return complain(api, "a kernel ran on another stream");
  }
  if (stand_in_current_device() != stand_in::kNoContext) {
    return complain(api, "the thread's context was changed");
  }
  return nullptr;
}

#endif
