// The shapes, storage and seeded contents of a case's tensors.
#pragma once

#include "conformance/attention.hpp"

namespace fulmen::conformance {

void make_tensors(Attention& attention);

}  // namespace fulmen::conformance
