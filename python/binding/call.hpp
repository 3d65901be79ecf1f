// One pass over Python tensors, put into the C ABI's terms.
#pragma once

#include <array>

#include "description.hpp"
#include "fulmen/fulmen.h"
#include "plan_cache.hpp"
#include "tensor.hpp"

namespace fulmen::python {

using Shape = std::array<int64_t, 4>;

// _core.pyi describes the arguments. They must outlive the call.
class Call {
 public:
  Call(const nb::dict& fields, fulmen_pass pass, int32_t threads);

  // Makes the tensors stand for ones on that CUDA device.
  void move_to_gpu(int32_t ordinal) { description_.set_device({FULMEN_CUDA, ordinal}); }

  void run(nb::handle allocate);
  nb::dict describe(int32_t capability) const;
  void precompile(int32_t capability) const;
  // For a call that has only masks and sequences.
  nb::object build_tile_map(const Shape& q, const Shape& k, const Shape& v, nb::handle allocate);

 private:
  void add(const Field& field, nb::handle value);
  void add_tensor(const Field& field, nb::handle value);
  void add_status(nb::handle value);
  void add_tile_map(const Field& field, nb::handle value);
  Tensor view(nb::handle object, const char* name);
  bool is_v_in_k() const;
  void use_current_stream();
  SharedPlan plan_for_gpu(int32_t capability) const;

  nb::handle first_;  // The tensor that decides the device.
  const char* first_name_ = "";
  Tensor k_{};
  Tensor v_{};
  Tensor k_slot_scales_{};
  Tensor v_slot_scales_{};
  Description description_;
  fulmen_arguments arguments_{};
  Exports exports_;
};

}  // namespace fulmen::python
