// Which optional parts of attention a problem's GPU kernels are compiled for.
#pragma once

#include <string>
#include <vector>

#include "common/cache_parameters.h"
#include "common/features.h"
#include "problem/problem.hpp"

namespace fulmen::gpu {

// bf16 for a type of 8 bits.
Element element_of_dtype(int32_t dtype);

// `dtype` has 8 bits.
EightBit code_of_dtype(int32_t dtype);

// The type that the kernels compute in. 8-bit inputs are widened to bf16, which has fp32's range.
Element element_of(const Problem& problem);

// The type in which they write out, or dq, dk and dv.
Element result_element_of(const Problem& problem);

Features features_of(const Problem& problem);

CacheKind cache_kind_of(const Problem& problem);

// For a program's name, as "-mapped-softcap".
std::string name_of(const Features& features);
const char* name_of(CacheKind kind);

// What a program's source starts with.
const char* preamble_of(bool has_lengths);

// For a program's source: an initialiser.
std::string source_of(const Features& features);
std::string source_of(CacheKind kind);

// The combinations that the tests compile: each feature alone, and all that go together at once.
std::vector<Features> sample_features(bool backward);

}  // namespace fulmen::gpu
