// The types that GPU kernels take, and how they see a tensor.
#pragma once

#include "common/base.h"

namespace fulmen {

enum class Element { kFloat16, kBfloat16, kFloat32 };

template <Element kElement>
struct Storage {
  using Type = uint16_t;
};
template <>
struct Storage<Element::kFloat32> {
  using Type = float;
};
template <Element kElement>
using Stored = typename Storage<kElement>::Type;

FULMEN_INLINE constexpr int bytes_of(Element element) {
  return element == Element::kFloat32 ? 4 : 2;
}

// Whether the scale can wait until the exponent, after the mask and the maximum: it must keep the
// order of the scores, and -inf, and neither overflow nor vanish when its base is changed.
FULMEN_INLINE constexpr bool is_fusable(float scale) { return 0x1p-60F < scale && scale < 0x1p60F; }

// q, k, v, out or a gradient. Strides are in elements.
struct Rows {
  void* data;
  int64_t batch_stride;
  int64_t token_stride;
  int64_t head_stride;
  int64_t dim_stride;
  int32_t dim;

  template <class T = uint16_t>
  FULMEN_INLINE T* at(int32_t batch, int32_t token, int32_t head) const {
    return static_cast<T*>(data) + batch * batch_stride + token * token_stride + head * head_stride;
  }
};

// One fp32 value for each row of each head. `data` is null if the caller left it out.
struct RowValues {
  float* data;
  int64_t batch_stride;
  int64_t head_stride;
  int64_t token_stride;

  FULMEN_INLINE float& at(int32_t batch, int32_t token, int32_t head) const {
    return data[batch * batch_stride + head * head_stride + token * token_stride];
  }
};

struct Statistics {
  RowValues lse;
  RowValues max;
  RowValues sum;
};

}  // namespace fulmen
