// Batch invariance: a sequence must give the same bits alone.
#pragma once

#include <optional>
#include <string>

#include "conformance/attention.hpp"

namespace fulmen::conformance {

// One of the sequences that have scores, if there is one that can be run alone.
std::optional<Sequence> choose_sequence(const Case& c);

// The forward pass of that sequence alone. A cache gets other pages, capacity and padding.
Attention isolate(const Attention& before, const Sequence& sequence);

// Once both have run. Returns the first breach, or "".
std::string compare_with_alone(const Attention& batch, const Sequence& sequence,
                               const Attention& alone);

}  // namespace fulmen::conformance
