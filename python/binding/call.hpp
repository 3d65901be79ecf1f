// One pass over Python tensors, put into the C ABI's terms.
#pragma once

#include <array>
#include <optional>

#include "fulmen/fulmen.h"
#include "tensor.hpp"

namespace fulmen::python {

// The left bound's anchor and distance, then the right bound's.
using Band = std::array<int64_t, 4>;

// _core.pyi describes the arguments. They must outlive the call.
class Call {
 public:
  Call(const nb::tuple& operands, const nb::tuple& indices, const Band& band,
       std::optional<double> scale, bool deterministic, int32_t threads);

  void run(nb::handle status, nb::handle allocate);
  nb::dict describe() const;

 private:
  Tensor view_beside_q(nb::handle object, const char* name);
  int32_t* status_word(nb::handle status);

  nb::handle q_;
  Device device_{};
  fulmen_problem problem_{};
  fulmen_arguments arguments_{};
  Exports exports_;
};

}  // namespace fulmen::python
