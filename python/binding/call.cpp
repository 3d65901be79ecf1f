#include "call.hpp"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <string>

#include "plan_cache.hpp"
#include "status.hpp"

namespace fulmen::python {
namespace {

// Where a tensor's layout goes in the problem, and its pointer in the arguments.
struct Slot {
  const char* name;
  fulmen_layout fulmen_problem::*layout;
  size_t pointer_offset;
  bool declares_alignment;
};

#define SLOT(name, declares_alignment) \
  Slot { #name, &fulmen_problem::name, offsetof(fulmen_arguments, name), declares_alignment }

constexpr size_t kForwardOperands = 7;
constexpr std::array kOperands = {SLOT(q, true),        SLOT(k, true),    SLOT(v, true),
                                  SLOT(out, true),      SLOT(lse, false), SLOT(row_max, false),
                                  SLOT(row_sum, false), SLOT(dout, true), SLOT(dlse, false),
                                  SLOT(dq, true),       SLOT(dk, true),   SLOT(dv, true)};
constexpr std::array kIndices = {SLOT(q_offsets, false), SLOT(k_offsets, false),
                                 SLOT(q_lengths, false), SLOT(k_lengths, false),
                                 SLOT(key_ranges, false)};

#undef SLOT

std::string device_name(Device device) {
  return device.type == FULMEN_CPU ? "cpu" : "cuda:" + std::to_string(device.index);
}

size_t workspace_bytes(const SharedPlan& plan) {
  size_t bytes = 0;
  check(fulmen_plan_workspace_bytes(plan.get(), &bytes));
  return bytes;
}

}  // namespace

Call::Call(const nb::tuple& operands, const nb::tuple& indices, const Band& band,
           std::optional<double> scale, bool deterministic, int32_t threads) {
  const bool backward = operands.size() == kOperands.size();
  if ((!backward && operands.size() != kForwardOperands) || indices.size() != kIndices.size()) {
    throw nb::type_error("attention: wrong number of tensors.");
  }
  q_ = operands[0];
  const Tensor q = view_tensor(q_, "q", exports_);
  device_ = q.device;

  problem_.size = sizeof problem_;
  problem_.pass = backward ? FULMEN_BACKWARD : FULMEN_FORWARD;
  problem_.device = device_.type;
  problem_.device_index = device_.index;
  problem_.threads = device_.type == FULMEN_CPU ? threads : 0;
  problem_.left = {band[0], band[1]};
  problem_.right = {band[2], band[3]};
  problem_.has_scale = scale.has_value() ? 1 : 0;
  problem_.scale = static_cast<float>(scale.value_or(0));
  problem_.deterministic = deterministic ? 1 : 0;
  arguments_.size = sizeof arguments_;

  const auto fill = [&](std::span<const Slot> slots, const nb::tuple& objects) {
    const Slot* next = slots.data();
    for (const nb::handle object : objects) {
      const Slot& slot = *next++;
      if (object.is_none()) continue;
      Tensor tensor = object.is(q_) ? q : view_beside_q(object, slot.name);
      if (slot.declares_alignment && reinterpret_cast<uintptr_t>(tensor.data) % 16 != 0) {
        tensor.layout.unaligned = 1;
      }
      problem_.*slot.layout = tensor.layout;
      std::memcpy(reinterpret_cast<char*>(&arguments_) + slot.pointer_offset, &tensor.data,
                  sizeof tensor.data);
    }
  };
  fill(kOperands, operands);
  fill(kIndices, indices);
}

Tensor Call::view_beside_q(nb::handle object, const char* name) {
  const Tensor tensor = view_tensor(object, name, exports_);
  if (tensor.device != device_) {
    PyErr_Format(PyExc_ValueError, "attention: %s is on %s, but q is on %s; use one device.", name,
                 device_name(tensor.device).c_str(), device_name(device_).c_str());
    throw nb::python_error();
  }
  return tensor;
}

int32_t* Call::status_word(nb::handle status) {
  if (status.is_none()) return nullptr;
  const Tensor word = view_beside_q(status, "status");
  const fulmen_layout& layout = word.layout;
  if (layout.dtype != FULMEN_INT32 ||
      std::any_of(layout.shape, layout.shape + layout.rank, [](int64_t n) { return n != 1; })) {
    throw nb::value_error("attention: status must be one int32.");
  }
  return static_cast<int32_t*>(word.data);
}

void Call::run(nb::handle status, nb::handle allocate) {
  const SharedPlan plan = plan_for(problem_);
  int32_t* const word = status_word(status);
  if (device_.type == FULMEN_CUDA) {
    arguments_.stream = current_stream(q_, device_);
    arguments_.status = word;
  }

  // Released as soon as the kernels are queued, which a stream-ordered allocator makes safe.
  nb::object workspace;
  arguments_.workspace_bytes = workspace_bytes(plan);
  if (arguments_.workspace_bytes != 0) {
    const size_t words = (arguments_.workspace_bytes + sizeof(float) - 1) / sizeof(float);
    workspace = allocate(q_, words);
    arguments_.workspace = view_beside_q(workspace, "workspace").data;
  }

  fulmen_status result = FULMEN_OK;
  {
    const nb::gil_scoped_release unlocked;
    result = fulmen_plan_run(plan.get(), &arguments_);
  }
  check(result);
}

nb::dict Call::describe() const {
  const SharedPlan plan = plan_for(problem_);
  fulmen_plan_info info{};
  info.size = sizeof info;
  check(fulmen_plan_describe(plan.get(), &info));

  nb::dict facts;
  facts["backend"] = info.backend;
  facts["kernel"] = info.kernel;
  facts["repacked"] = info.repacked;
  facts["query_tile"] = info.query_tile;
  facts["key_tile"] = info.key_tile;
  facts["workspace_bytes"] = workspace_bytes(plan);
  return facts;
}

}  // namespace fulmen::python
