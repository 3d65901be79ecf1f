// Plain attention, written from the formula and sharing nothing with the library.
#pragma once

#include "attention.hpp"

namespace fulmen::cpu_test {

// Sets to NaN each input row that takes part in no visible pair.
void poison_unused_rows(Attention& attention);

// The accuracy rule, on all that both passes wrote. The largest error against fp64 is at most twice
// that of plain attention in the input type, plus a few roundings of the terms summed. Infinities,
// NaNs and the zeros of unused rows match by position, and no padding is written.
testing::AssertionResult matches_reference(const Attention& attention);

}  // namespace fulmen::cpu_test
