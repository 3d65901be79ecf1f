#include "call.hpp"

#include <nanobind/stl/array.h>

#include <algorithm>
#include <bit>
#include <optional>
#include <string>
#include <utility>

#include "host_workspace.hpp"
#include "status.hpp"

namespace fulmen::python {
namespace {

std::string device_name(Device device) {
  return device.type == FULMEN_CPU ? "cpu" : "cuda:" + std::to_string(device.index);
}

size_t workspace_bytes(const SharedPlan& plan) {
  size_t bytes = 0;
  check(fulmen_plan_workspace_bytes(plan.get(), &bytes));
  return bytes;
}

size_t words_for(size_t bytes) { return (bytes + sizeof(int32_t) - 1) / sizeof(int32_t); }

template <class Integer>
int64_t integer(const Field& field, nb::handle value) {
  int overflow = 0;
  const int64_t result = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (result == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  if (overflow != 0 || !std::in_range<Integer>(result)) {
    PyErr_Format(PyExc_ValueError, "attention: %s is %R, which does not fit %zu bits.", field.name,
                 value.ptr(), 8 * sizeof(Integer));
    throw nb::python_error();
  }
  return result;
}

fulmen_layout compact(const Shape& shape) {
  fulmen_layout layout{FULMEN_BFLOAT16, 4, 0, {}, {}};
  uint64_t stride = 1;  // It may wrap, for shapes that the plan refuses.
  for (int axis = 3; axis >= 0; --axis) {
    layout.shape[axis] = shape[axis];
    layout.strides[axis] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(shape[axis]);
  }
  return layout;
}

bool are_front_columns(const Tensor& part, const Tensor& whole) {
  if (part.data == nullptr || part.data != whole.data) return false;
  for (int axis = 0; axis < 4; ++axis) {
    if (part.layout.shape[axis] > 1 && part.layout.strides[axis] != whole.layout.strides[axis]) {
      return false;
    }
  }
  return part.layout.shape[3] <= whole.layout.shape[3];
}

template <class Function>
void call_unlocked(const Function& function) {
  fulmen_status result = FULMEN_OK;
  {
    const nb::gil_scoped_release unlocked;
    result = function();
  }
  check(result);
}

}  // namespace

Call::Call(const nb::dict& fields, fulmen_pass pass, int32_t threads)
    : description_(pass, threads) {
  arguments_.size = sizeof arguments_;
  for (const auto [name, value] : fields) {
    if (!value.is_none()) add(field_named(name), value);
  }
  if (!first_.is_valid()) throw nb::type_error("attention: the problem has no tensor.");
  if (is_v_in_k()) {
    static const Field* v_in_k = nullptr;
    if (v_in_k == nullptr) v_in_k = &field_named("v_in_k");
    description_.add(*v_in_k, 1);
  }
}

bool Call::is_v_in_k() const {
  if (arguments_.cache_lengths == nullptr || !are_front_columns(v_, k_)) return false;
  const fulmen_layout& of_k = k_slot_scales_.layout;
  const fulmen_layout& of_v = v_slot_scales_.layout;
  if (of_k.dtype == FULMEN_ABSENT && of_v.dtype == FULMEN_ABSENT) return true;
  return are_front_columns(v_slot_scales_, k_slot_scales_) &&
         std::equal(of_k.shape, of_k.shape + 3, of_v.shape) &&
         k_.layout.shape[3] * of_v.shape[3] == v_.layout.shape[3] * of_k.shape[3];
}

void Call::add(const Field& field, nb::handle value) {
  switch (field.kind) {
    case Kind::kTensor:
    case Kind::kVectorised:
      add_tensor(field, value);
      break;
    case Kind::kInt16:
      description_.add(field, integer<int16_t>(field, value));
      break;
    case Kind::kInt32:
    case Kind::kFormat:
    case Kind::kDoutFormat:
      description_.add(field, integer<int32_t>(field, value));
      break;
    case Kind::kInt64:
      description_.add(field, integer<int64_t>(field, value));
      break;
    case Kind::kFloat:
    case Kind::kDouble:
    case Kind::kScale:
      description_.add(field, std::bit_cast<int64_t>(nb::cast<double>(value)));
      break;
    case Kind::kBand:
      description_.add(field, nb::cast<std::array<int64_t, 4>>(value));
      break;
    case Kind::kSeed:
      store(arguments_, field, integer<int64_t>(field, value));
      break;
    case Kind::kStatus:
      add_status(value);
      break;
    case Kind::kTileMap:
      add_tile_map(field, value);
      break;
  }
}

void Call::add_tensor(const Field& field, nb::handle value) {
  Tensor tensor = view(value, field.name);
  if (field.kind == Kind::kVectorised && reinterpret_cast<uintptr_t>(tensor.data) % 16 != 0) {
    tensor.layout.unaligned = 1;
  }
  description_.add(field, tensor.layout);
  store(arguments_, field, tensor.data);
  if (field.in_problem == offsetof(fulmen_problem, k)) k_ = tensor;
  if (field.in_problem == offsetof(fulmen_problem, v)) v_ = tensor;
  if (field.in_problem == offsetof(fulmen_problem, k_slot_scales)) k_slot_scales_ = tensor;
  if (field.in_problem == offsetof(fulmen_problem, v_slot_scales)) v_slot_scales_ = tensor;
}

void Call::add_status(nb::handle value) {
  const Tensor word = view(value, "status");
  const fulmen_layout& layout = word.layout;
  if (layout.dtype != FULMEN_INT32 ||
      std::any_of(layout.shape, layout.shape + layout.rank, [](int64_t n) { return n != 1; })) {
    throw nb::value_error("attention: status must be one int32.");
  }
  if (word.device.type == FULMEN_CUDA) arguments_.status = static_cast<int32_t*>(word.data);
}

void Call::add_tile_map(const Field& field, nb::handle value) {
  const Tensor map = view(value, field.name);
  const fulmen_layout& layout = map.layout;
  if (layout.dtype != FULMEN_INT32 || layout.rank != 1 ||
      (layout.shape[0] > 1 && layout.strides[0] != 1)) {
    throw nb::value_error("attention: tile_map must be a compact row of int32.");
  }
  description_.add(field, 1);
  if (layout.shape[0] == 0) return;
  arguments_.tile_map = map.data;
  arguments_.tile_map_bytes = layout.shape[0] * sizeof(int32_t);
}

Tensor Call::view(nb::handle object, const char* name) {
  const Tensor tensor = view_tensor(object, name, exports_);
  if (!first_.is_valid()) {
    first_ = object;
    first_name_ = name;
    description_.set_device(tensor.device);
  } else if (tensor.device != description_.device()) {
    PyErr_Format(PyExc_ValueError, "attention: %s is on %s, but %s is on %s; use one device.", name,
                 device_name(tensor.device).c_str(), first_name_,
                 device_name(description_.device()).c_str());
    throw nb::python_error();
  }
  return tensor;
}

void Call::use_current_stream() {
  const Device device = description_.device();
  if (device.type == FULMEN_CUDA) arguments_.stream = current_stream(first_, device);
}

void Call::run(nb::handle allocate) {
  const SharedPlan plan = plan_for(description_);
  use_current_stream();

  // Released as soon as the kernels are queued, which a stream-ordered allocator makes safe.
  nb::object workspace;
  std::optional<HostWorkspace> kept;
  arguments_.workspace_bytes = workspace_bytes(plan);
  if (description_.device().type == FULMEN_CPU &&
      HostWorkspace::is_worth_keeping(arguments_.workspace_bytes)) {
    arguments_.workspace = kept.emplace(arguments_.workspace_bytes).data();
  } else if (arguments_.workspace_bytes != 0) {
    workspace = allocate(first_, words_for(arguments_.workspace_bytes));
    arguments_.workspace = view(workspace, "workspace").data;
  }
  call_unlocked([&] { return fulmen_plan_run(plan.get(), &arguments_); });
}

nb::object Call::build_tile_map(const Shape& q, const Shape& k, const Shape& v,
                                nb::handle allocate) {
  // A map serves every problem of these shapes, so the simplest one will do.
  description_.add(field_named("q"), compact(q));
  description_.add(field_named("k"), compact(k));
  description_.add(field_named("v"), compact(v));
  description_.add(field_named("out"), compact({q[0], q[1], q[2], v[3]}));
  description_.add(field_named("has_tile_map"), 1);
  const SharedPlan plan = plan_for(description_);
  use_current_stream();

  size_t bytes = 0;
  check(fulmen_plan_tile_map_bytes(plan.get(), &bytes));
  nb::object map = allocate(first_, words_for(bytes));
  const Tensor room = view(map, "tile_map");
  arguments_.tile_map_bytes = room.layout.shape[0] * sizeof(int32_t);
  if (arguments_.tile_map_bytes != 0) arguments_.tile_map = room.data;
  call_unlocked([&] { return fulmen_plan_build_tile_map(plan.get(), &arguments_); });
  return map;
}

SharedPlan Call::plan_for_gpu(int32_t capability) const {
  fulmen_problem problem = description_.problem();
  problem.device = FULMEN_CUDA;
  problem.threads = 0;
  fulmen_plan* plan = nullptr;
  check(fulmen_plan_create_for(&problem, capability, &plan));
  return {plan, fulmen_plan_destroy};
}

void Call::precompile(int32_t capability) const {
  const SharedPlan plan = plan_for_gpu(capability);
  call_unlocked([&] { return fulmen_plan_prepare(plan.get()); });
}

nb::dict Call::describe(int32_t capability) const {
  const SharedPlan plan = capability == 0 ? plan_for(description_) : plan_for_gpu(capability);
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
