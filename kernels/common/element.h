// The types that GPU kernels take, and how they see a tensor.
#pragma once

#include "common/base.h"

namespace fulmen {

enum class Element { kFloat16, kBfloat16 };

// Whether the scale can wait until the exponent, after the mask and the maximum: it must keep the
// order of the scores, and -inf, and neither overflow nor vanish when its base is changed.
FULMEN_INLINE constexpr bool is_fusable(float scale) { return 0x1p-60F < scale && scale < 0x1p60F; }

// q, k, v, out or a gradient. Strides are in elements.
struct Rows {
  uint16_t* data;
  int64_t batch_stride;
  int64_t token_stride;
  int64_t head_stride;
  int64_t dim_stride;
  int32_t dim;

  FULMEN_INLINE uint16_t* at(int32_t batch, int32_t token, int32_t head) const {
    return data + batch * batch_stride + token * token_stride + head * head_stride;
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
