// Draws the features of a case whose sizes, band and scale are known.
#pragma once

#include "conformance/case.hpp"
#include "conformance/variants.hpp"

namespace fulmen::conformance {

void draw_features(Dice& dice, const Variant& variant, Case& c);

}  // namespace fulmen::conformance
