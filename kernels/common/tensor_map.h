// The descriptor through which TMA sees a tensor. The driver fills it in.
#pragma once

#include "common/base.h"

namespace fulmen {

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

}  // namespace fulmen
