// The functions of ascend.h. No exception leaves this file.
#include <memory>

#include "api/sized.hpp"
#include "compat/ascend/request.hpp"

using fulmen::compat::Job;

struct fulmen_ascend_executor {
  Job job;
  bool is_backward;
};

namespace fulmen::compat::ascend {
namespace {

template <class Body>
fulmen_ascend_status status_of(const Body& body) noexcept {
  bool is_missing = false;
  const fulmen_status status = guarded([&] {
    try {
      body();
    } catch (const Missing&) {
      is_missing = true;
      throw;
    }
  });
  if (status == FULMEN_OK) return FULMEN_ASCEND_SUCCESS;
  if (is_missing) return FULMEN_ASCEND_NULL_ARGUMENT;
  const bool is_invalid = status == FULMEN_INVALID_ARGUMENT || status == FULMEN_UNSUPPORTED;
  return is_invalid ? FULMEN_ASCEND_INVALID_ARGUMENT : FULMEN_ASCEND_RUNTIME_ERROR;
}

template <class T>
T* present(const char* name, T* pointer) {
  if (pointer == nullptr) throw Missing(concat(name, " is null."));
  return pointer;
}

Job job_of(const fulmen_ascend_call* call, bool is_backward, bool is_bound) {
  const Request request(read_sized("call", present("call", call)), is_backward, is_bound);
  return {{request.device, request.device_index}, [request](Job& job) { translate(request, job); }};
}

fulmen_ascend_status plan(const fulmen_ascend_call* call, bool is_backward, uint64_t* size,
                          fulmen_ascend_executor** executor) {
  return status_of([&] {
    present("workspace_size", size);
    *present("executor", executor) = nullptr;
    *executor = new fulmen_ascend_executor{job_of(call, is_backward, false), is_backward};
    *size = (*executor)->job.workspace_bytes();
  });
}

fulmen_ascend_status bound(const fulmen_ascend_call* call, bool is_backward, uint64_t* size) {
  return status_of([&] {
    *present("workspace_size", size) = job_of(call, is_backward, true).workspace_bytes();
  });
}

fulmen_ascend_status run(void* workspace, uint64_t size, fulmen_ascend_executor* executor,
                         bool is_backward, void* stream) {
  const std::unique_ptr<fulmen_ascend_executor> owner(executor);
  return status_of([&] {
    if (present("executor", executor)->is_backward != is_backward) {
      fail(FULMEN_INVALID_ARGUMENT, "executor belongs to the other operator.");
    }
    if (size < executor->job.workspace_bytes()) {
      fail(FULMEN_INVALID_ARGUMENT, "workspace_size is ", size, ", but the call needs ",
           executor->job.workspace_bytes(), ".");
    }
    executor->job.run(present("workspace", workspace), stream);
  });
}

}  // namespace
}  // namespace fulmen::compat::ascend

namespace ascend = fulmen::compat::ascend;

fulmen_ascend_status fulmen_ascend_score_workspace_size(const fulmen_ascend_call* call,
                                                        uint64_t* workspace_size,
                                                        fulmen_ascend_executor** executor) {
  return ascend::plan(call, false, workspace_size, executor);
}

fulmen_ascend_status fulmen_ascend_score_grad_workspace_size(const fulmen_ascend_call* call,
                                                             uint64_t* workspace_size,
                                                             fulmen_ascend_executor** executor) {
  return ascend::plan(call, true, workspace_size, executor);
}

fulmen_ascend_status fulmen_ascend_score(void* workspace, uint64_t workspace_size,
                                         fulmen_ascend_executor* executor, void* stream) {
  return ascend::run(workspace, workspace_size, executor, false, stream);
}

fulmen_ascend_status fulmen_ascend_score_grad(void* workspace, uint64_t workspace_size,
                                              fulmen_ascend_executor* executor, void* stream) {
  return ascend::run(workspace, workspace_size, executor, true, stream);
}

fulmen_ascend_status fulmen_ascend_score_max_workspace_size(const fulmen_ascend_call* call,
                                                            uint64_t* workspace_size) {
  return ascend::bound(call, false, workspace_size);
}

fulmen_ascend_status fulmen_ascend_score_grad_max_workspace_size(const fulmen_ascend_call* call,
                                                                 uint64_t* workspace_size) {
  return ascend::bound(call, true, workspace_size);
}

void fulmen_ascend_executor_destroy(fulmen_ascend_executor* executor) { delete executor; }

const char* fulmen_ascend_last_error(void) {
  const char* message = fulmen::compat::last_message();
  return message == nullptr ? "" : message;
}
