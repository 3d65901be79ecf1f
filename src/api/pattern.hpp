// The pattern of dropout, written out for a caller.
#pragma once

#include "fulmen/fulmen.h"

namespace fulmen {

void write_pattern(const fulmen_pattern& pattern, uint8_t* kept);

}  // namespace fulmen
