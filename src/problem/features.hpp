// Validates the optional parts of a problem: masks, score terms, dropout, tails and scales.
#pragma once

#include "problem/problem.hpp"

namespace fulmen {

// The problem's extents have been filled in. It completes the fields that follow from the features.
void check_features(Problem& problem);

void check_probability(double dropout);

}  // namespace fulmen
