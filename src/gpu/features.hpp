// Which optional parts of attention a problem's GPU kernels are compiled for.
#pragma once

#include <string>
#include <vector>

#include "common/features.h"
#include "problem/problem.hpp"

namespace fulmen::gpu {

// The type that the kernels compute in. 8-bit inputs are widened to bf16, which has fp32's range.
Element element_of(const Problem& problem);

Features features_of(const Problem& problem);

// For a program's name, as "-mapped-softcap".
std::string name_of(const Features& features);

// For a program's source: an initialiser.
std::string source_of(const Features& features);

// The combinations that the tests compile: each feature alone, and all that go together at once.
std::vector<Features> sample_features(bool backward);

}  // namespace fulmen::gpu
