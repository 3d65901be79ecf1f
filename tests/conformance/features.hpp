// Draws the features of a case whose sizes, band and scale are known.
#pragma once

#include "conformance/case.hpp"
#include "conformance/variants.hpp"

namespace fulmen::conformance {

void draw_features(Dice& dice, const Variant& variant, Case& c);

// Turns a case without hooks into a forward pass that Hopper runs on FP8 tensor cores.
void suit_eight_bit_cores(Dice& dice, Case& c);

}  // namespace fulmen::conformance
