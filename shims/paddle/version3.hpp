// The work behind libflashattnv3.so.
#pragma once

#include "version3_fields.h"

namespace fulmen::compat::paddle {

#define FULMEN_MEMBER(type, name) type name{};

struct ForwardFields {
  PADDLE_SHARED_FIELDS(FULMEN_MEMBER)
};

struct BackwardFields : ForwardFields {
  PADDLE_BACKWARD_FIELDS(FULMEN_MEMBER)
};

#undef FULMEN_MEMBER

void run_forward(const ForwardFields& fields, void* stream);
void run_backward(const BackwardFields& fields, void* stream);

}  // namespace fulmen::compat::paddle
