// Rules that many tensors of a problem share. Each throws a Failure that names the tensor.
#pragma once

#include <algorithm>

#include "problem/error.hpp"
#include "problem/layout.hpp"
#include "problem/problem.hpp"

namespace fulmen {

constexpr fulmen_status kInvalid = FULMEN_INVALID_ARGUMENT;

inline void require(const char* name, const fulmen_layout& layout, const char* by) {
  if (!is_present(layout)) fail(kInvalid, name, " is absent, but ", by, " needs it.");
}

// The next three accept an absent tensor.
inline void expect_dtype(const char* name, const fulmen_layout& layout, int32_t dtype,
                         const char* reason = "") {
  if (is_present(layout) && layout.dtype != dtype) {
    fail(kInvalid, name, " is ", dtype_name(layout.dtype), ", but must be ", dtype_name(dtype),
         reason, ".");
  }
}

inline void expect_shape(const char* name, const fulmen_layout& layout,
                         std::span<const int64_t> shape, const char* reason) {
  if (is_present(layout) && !std::ranges::equal(shape_of(layout), shape)) {
    fail(kInvalid, name, " has shape ", List{shape_of(layout)}, ", but must have shape ",
         List{shape}, ": ", reason, ".");
  }
}

inline void expect_float(const char* name, const fulmen_layout& layout, const char* others = "") {
  if (layout.dtype > FULMEN_FLOAT32) {
    fail(kInvalid, name, " is ", dtype_name(layout.dtype),
         ", but must be float16, bfloat16 or float32", others, ".");
  }
}

inline void check_anchor(const char* name, const fulmen_bound& bound) {
  if (bound.anchor < FULMEN_UNBOUNDED || bound.anchor > FULMEN_TOP_LEFT) {
    fail(kInvalid, name, ".anchor is ", bound.anchor, ", which is not a fulmen_anchor.");
  }
}

inline bool is_multiple(int64_t a, int64_t b) { return b == 0 ? a == 0 : a % b == 0; }

}  // namespace fulmen
