// The rules for a KV cache, and for the options that go with serving.
#pragma once

#include "problem/problem.hpp"

namespace fulmen {

// Sets `keys` to the capacity of a sequence. It runs before the features are checked.
void check_cache(Problem& p);

// Appended tokens, rotary embedding and the options. It runs after the features are checked.
void check_serving(const Problem& p);

// Throws unless every length, page number and position that the run will use is in range. They are
// on the host.
void check_cache_values(const Problem& p, const fulmen_arguments& a);

}  // namespace fulmen
