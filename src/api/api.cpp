// The C ABI. No exception leaves this file.
#include <memory>
#include <mutex>
#include <new>
#include <optional>
#include <string>

#include "api/pattern.hpp"
#include "api/sized.hpp"
#include "cpu/plan.hpp"
#include "fulmen/fulmen.h"
#include "gpu/cache.hpp"
#include "gpu/device.hpp"
#include "gpu/nvrtc.hpp"
#include "plan/plan.hpp"
#include "plan/workspace.hpp"
#include "problem/error.hpp"

struct fulmen_plan {
  std::unique_ptr<const fulmen::Plan> backend;

  // Made on demand: most plans are never described.
  mutable std::mutex summary_mutex;
  mutable std::optional<fulmen::PlanSummary> summary;
};

namespace fulmen {
namespace {

thread_local const char* last_error = "";

fulmen_status remember(fulmen_status status, const char* message) noexcept {
  thread_local std::string storage;
  try {
    storage = message;
    last_error = storage.c_str();
  } catch (const std::bad_alloc&) {
    last_error = "the host ran out of memory while reporting an error.";
  }
  return status;
}

template <class Body>
fulmen_status guarded(const Body& body) noexcept {
  try {
    body();
    return FULMEN_OK;
  } catch (const Failure& failure) {
    return remember(failure.status(), failure.what());
  } catch (const std::bad_alloc&) {
    return remember(FULMEN_OUT_OF_MEMORY, "the host is out of memory.");
  } catch (const std::exception& exception) {
    return remember(FULMEN_INTERNAL_ERROR, exception.what());
  } catch (...) {
    return remember(FULMEN_INTERNAL_ERROR, "an exception of unknown type was thrown.");
  }
}

const Plan& backend_of(const fulmen_plan* plan) { return *dereference("plan", plan).backend; }

fulmen_plan* new_plan(const Problem& problem) {
  auto created = std::make_unique<fulmen_plan>();
  created->backend = make_plan(problem);
  return created.release();
}

const Plan& runnable_backend_of(const fulmen_plan* plan) {
  const Plan& backend = backend_of(plan);
  if (gpu::is_absent(backend.problem().device_index)) {
    fail(FULMEN_INVALID_ARGUMENT, "the plan is from fulmen_plan_create_for, so it cannot run.");
  }
  return backend;
}

size_t with_room_to_align(size_t bytes) {
  return bytes == 0 ? 0 : bytes + WorkspaceLayout::kAlignment - 1;
}

// Narrows the workspace to the aligned part that the plan uses. The full size is demanded even of
// an aligned one, so that a mistake does not hide until the address changes.
void align_workspace(const Plan& plan, fulmen_arguments& arguments) {
  const size_t used = plan.workspace_bytes();
  const size_t needed = with_room_to_align(used);
  if (arguments.workspace_bytes < needed) {
    fail(FULMEN_INVALID_ARGUMENT, "workspace_bytes is ", arguments.workspace_bytes,
         ", but the plan needs ", needed, ", as fulmen_plan_workspace_bytes reports.");
  }
  if (needed > 0 && arguments.workspace == nullptr) {
    fail(FULMEN_INVALID_ARGUMENT, "workspace is null, but the plan needs ", needed, " bytes.");
  }
  std::align(WorkspaceLayout::kAlignment, used, arguments.workspace, arguments.workspace_bytes);
  arguments.workspace_bytes = used;
}

void check_room_for_map(const Plan& plan, const fulmen_arguments& arguments) {
  const size_t needed = plan.problem().has_tile_map != 0 ? plan.tile_map_bytes() : 0;
  if (arguments.tile_map_bytes < needed) {
    fail(FULMEN_INVALID_ARGUMENT, "tile_map_bytes is ", arguments.tile_map_bytes,
         ", but the plan needs ", needed, ", as fulmen_plan_tile_map_bytes reports.");
  }
  if (needed > 0 && arguments.tile_map == nullptr) {
    fail(FULMEN_INVALID_ARGUMENT, "tile_map is null, but the plan needs ", needed, " bytes.");
  }
}

const PlanSummary& summary_of(const fulmen_plan& plan) {
  const std::lock_guard lock(plan.summary_mutex);
  return plan.summary ? *plan.summary : plan.summary.emplace(plan.backend->summary());
}

}  // namespace
}  // namespace fulmen

using fulmen::dereference;
using fulmen::guarded;

const char* fulmen_version() { return FULMEN_VERSION; }

const char* fulmen_last_error() { return fulmen::last_error; }

fulmen_status fulmen_plan_create(const fulmen_problem* problem, fulmen_plan** plan) {
  return guarded([&] {
    fulmen_plan*& result = dereference("plan", plan);
    result = fulmen::new_plan(fulmen::Problem(fulmen::read_sized("problem", problem)));
  });
}

fulmen_status fulmen_plan_create_for(const fulmen_problem* problem, int32_t capability,
                                     fulmen_plan** plan) {
  return guarded([&] {
    fulmen_plan*& result = dereference("plan", plan);
    fulmen::Problem checked(fulmen::read_sized("problem", problem));
    if (checked.device != FULMEN_CUDA) {
      fulmen::fail(FULMEN_INVALID_ARGUMENT, "a plan for a GPU needs the device FULMEN_CUDA.");
    }
    checked.device_index = fulmen::gpu::absent_device(capability);
    result = fulmen::new_plan(checked);
  });
}

void fulmen_plan_destroy(fulmen_plan* plan) { delete plan; }

fulmen_status fulmen_plan_workspace_bytes(const fulmen_plan* plan, size_t* bytes) {
  return guarded([&] {
    dereference("bytes", bytes) =
        fulmen::with_room_to_align(fulmen::backend_of(plan).workspace_bytes());
  });
}

fulmen_status fulmen_plan_describe(const fulmen_plan* plan, fulmen_plan_info* info) {
  return guarded([&] {
    const fulmen::PlanSummary& summary = fulmen::summary_of(dereference("plan", plan));
    fulmen::write_sized("info",
                        {.size = 0,
                         .backend = summary.backend,
                         .kernel = summary.kernel.c_str(),
                         .repacked = summary.repacked.c_str(),
                         .query_tile = summary.query_tile,
                         .key_tile = summary.key_tile},
                        info);
  });
}

fulmen_status fulmen_plan_prepare(const fulmen_plan* plan) {
  return guarded([&] { fulmen::backend_of(plan).prepare(); });
}

fulmen_status fulmen_plan_run(const fulmen_plan* plan, const fulmen_arguments* arguments) {
  return guarded([&] {
    const fulmen::Plan& backend = fulmen::runnable_backend_of(plan);
    fulmen_arguments ours = fulmen::read_sized("arguments", arguments);
    fulmen::align_workspace(backend, ours);
    fulmen::check_room_for_map(backend, ours);
    backend.problem().check(ours);
    backend.run(ours);
  });
}

fulmen_status fulmen_plan_tile_map_bytes(const fulmen_plan* plan, size_t* bytes) {
  return guarded([&] { dereference("bytes", bytes) = fulmen::backend_of(plan).tile_map_bytes(); });
}

fulmen_status fulmen_plan_build_tile_map(const fulmen_plan* plan,
                                         const fulmen_arguments* arguments) {
  return guarded([&] {
    const fulmen::Plan& backend = fulmen::runnable_backend_of(plan);
    const fulmen_arguments ours = fulmen::read_sized("arguments", arguments);
    if (backend.problem().has_tile_map == 0) {
      fulmen::fail(FULMEN_INVALID_ARGUMENT, "the plan's problem has has_tile_map = 0.");
    }
    fulmen::check_room_for_map(backend, ours);
    backend.problem().check_for_map(ours);
    if (backend.tile_map_bytes() > 0) backend.build_tile_map(ours);
  });
}

fulmen_status fulmen_dropout_pattern(const fulmen_pattern* pattern, uint8_t* kept) {
  return guarded([&] { fulmen::write_pattern(fulmen::read_sized("pattern", pattern), kept); });
}

fulmen_status fulmen_system_report(const char** report) {
  return guarded([&] {
    thread_local std::string storage;
    const char*& result = dereference("report", report);
    storage = fulmen::concat("version: ", fulmen_version(), "\n", fulmen::cpu::report(),
                             fulmen::gpu::report());
    result = storage.c_str();
  });
}

fulmen_status fulmen_kernel_cache_folder(const char** folder) {
  return guarded([&] {
    thread_local std::string storage;
    const char*& result = dereference("folder", folder);
    storage = fulmen::gpu::DiskCache::from_environment().folder();
    result = storage.c_str();
  });
}

fulmen_status fulmen_add_nvrtc_folder(const char* folder) {
  return guarded([&] { fulmen::gpu::add_nvrtc_folder(&dereference("folder", folder)); });
}
