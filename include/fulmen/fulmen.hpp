// Fulmen for C++17 and later: ownership, exceptions and layouts over fulmen.h, which gives the
// rules.
#ifndef FULMEN_FULMEN_HPP_
#define FULMEN_FULMEN_HPP_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "fulmen/fulmen.h"

namespace fulmen {
// Keeps these symbols apart from those inside the library.
inline namespace v1 {

class Error : public std::runtime_error {
 public:
  Error(fulmen_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  fulmen_status status() const noexcept { return status_; }

 private:
  fulmen_status status_;
};

// Throws if a call to the C interface, just made on this thread, has failed.
inline void check(fulmen_status status) {
  if (status != FULMEN_OK) throw Error(status, fulmen_last_error());
}

// Strides are in elements.
inline fulmen_layout strided(fulmen_dtype dtype, std::initializer_list<int64_t> shape,
                             std::initializer_list<int64_t> strides) {
  if (shape.size() > 4 || strides.size() != shape.size()) {
    throw Error(FULMEN_INVALID_ARGUMENT,
                "a layout has at most 4 axes and a stride for each, but shape has " +
                    std::to_string(shape.size()) + " entries and strides has " +
                    std::to_string(strides.size()) + ".");
  }
  fulmen_layout layout{};
  layout.dtype = dtype;
  layout.rank = static_cast<int16_t>(shape.size());
  std::copy(shape.begin(), shape.end(), layout.shape);
  std::copy(strides.begin(), strides.end(), layout.strides);
  return layout;
}

// Row-major, with no gaps.
inline fulmen_layout compact(fulmen_dtype dtype, std::initializer_list<int64_t> shape) {
  fulmen_layout layout = strided(dtype, shape, shape);
  uint64_t stride = 1;  // May wrap, for a shape that a plan refuses.
  for (int axis = layout.rank - 1; axis >= 0; --axis) {
    layout.strides[axis] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(layout.shape[axis]);
  }
  return layout;
}

// The same memory with two axes exchanged: transposed(compact(dtype, {B, H, S, D}), 1, 2) describes
// a tensor stored with its heads before its tokens.
inline fulmen_layout transposed(fulmen_layout layout, int a, int b) {
  if (std::min(a, b) < 0 || std::max(a, b) >= std::min<int>(layout.rank, 4)) {
    throw Error(FULMEN_INVALID_ARGUMENT, "axes " + std::to_string(a) + " and " + std::to_string(b) +
                                             " must both lie within the layout's rank of " +
                                             std::to_string(layout.rank) + ".");
  }
  std::swap(layout.shape[a], layout.shape[b]);
  std::swap(layout.strides[a], layout.strides[b]);
  return layout;
}

// The C structs, zeroed and with their size set.
struct Problem : fulmen_problem {
  Problem() : fulmen_problem{} { size = sizeof(fulmen_problem); }
};

struct Arguments : fulmen_arguments {
  Arguments() : fulmen_arguments{} { size = sizeof(fulmen_arguments); }
};

class Plan {
 public:
  explicit Plan(const fulmen_problem& problem) {
    fulmen_plan* plan = nullptr;
    check(fulmen_plan_create(&problem, &plan));
    plan_.reset(plan);
  }

  size_t workspace_bytes() const {
    size_t bytes = 0;
    check(fulmen_plan_workspace_bytes(get(), &bytes));
    return bytes;
  }

  // The strings live as long as the plan.
  fulmen_plan_info describe() const {
    fulmen_plan_info info{};
    info.size = sizeof(info);
    check(fulmen_plan_describe(get(), &info));
    return info;
  }

  void prepare() const { check(fulmen_plan_prepare(get())); }
  void run(const fulmen_arguments& arguments) const { check(fulmen_plan_run(get(), &arguments)); }

  size_t tile_map_bytes() const {
    size_t bytes = 0;
    check(fulmen_plan_tile_map_bytes(get(), &bytes));
    return bytes;
  }
  void build_tile_map(const fulmen_arguments& arguments) const {
    check(fulmen_plan_build_tile_map(get(), &arguments));
  }

  // Null once the plan has been moved from.
  const fulmen_plan* get() const noexcept { return plan_.get(); }

 private:
  struct Destroy {
    void operator()(fulmen_plan* plan) const noexcept { fulmen_plan_destroy(plan); }
  };

  std::unique_ptr<fulmen_plan, Destroy> plan_;
};

inline std::string system_report() {
  const char* report = nullptr;
  check(fulmen_system_report(&report));
  return report;
}

}  // namespace v1
}  // namespace fulmen

#endif  // FULMEN_FULMEN_HPP_
