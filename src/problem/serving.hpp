// The rules for a KV cache, and for the options that go with serving.
#pragma once

#include "problem/problem.hpp"

namespace fulmen {

// Sets `keys` to the capacity of a sequence. It runs before the features are checked.
void check_cache(Problem& p);

// Appended tokens, rotary embedding and the options. It runs after the features are checked.
void check_serving(Problem& p);

// These throw unless the values that the run will use are in range. They are on the host.
void check_cache_lengths(const Problem& p, const fulmen_arguments& a);
void check_room_for_values(const Problem& problem, const fulmen_arguments& arguments);
void check_pages_and_positions(const Problem& p, const fulmen_arguments& a);

}  // namespace fulmen
