// Draws what an inference engine adds to a problem.
#pragma once

#include "conformance/case.hpp"
#include "conformance/variants.hpp"

namespace fulmen::conformance {

// Turns a dense batch into sequences of at most its queries and keys, whose keys lie in a cache.
void draw_cached_sequences(Dice& dice, const Variant& variant, Case& c);

// Where the keys lie, and how they are counted.
void draw_paging(Dice& dice, CacheForm& form);

// The cache's type and parts, rotary embedding and faults, once the other features are drawn.
void draw_cache_features(Dice& dice, const Variant& variant, Case& c);

// As the only mask form, or beside the others.
void draw_recent_mask(Dice& dice, bool alone, Case& c);

}  // namespace fulmen::conformance
