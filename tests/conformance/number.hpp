// The floating-point types, written from their definitions.
#pragma once

#include <cstdint>

#include "fulmen/fulmen.h"

namespace fulmen::conformance {

inline bool has_eight_bits(fulmen_dtype dtype) { return dtype >= FULMEN_FLOAT8_E4M3; }

int bits_of_type(int32_t dtype);

// The nearest value of the type. Ties go to even, except with 8 bits, which also saturate.
double round_to(fulmen_dtype dtype, double x);

// The next three take types of 16 and 32 bits.
double unit_roundoff(fulmen_dtype dtype);  // The largest relative error of round_to.
double smallest(fulmen_dtype dtype);       // Of the positive values.
double lowest(fulmen_dtype dtype);         // Of the finite values.

// The next two take types of 8 and 16 bits.
double decode(fulmen_dtype dtype, uint16_t bits);
uint16_t encode(fulmen_dtype dtype, double x);  // Of round_to(dtype, x).

}  // namespace fulmen::conformance
