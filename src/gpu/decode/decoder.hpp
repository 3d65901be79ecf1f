// Launches the decode kernels, for a whole problem or for the short sequences of a packed batch.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/cache.h"
#include "gpu/device.hpp"
#include "problem/problem.hpp"

namespace fulmen::decode {

// The forward pass of another family leaves the sequences with at most this many queries to a
// Decoder. It is 0 if there is to be none, and otherwise the same for every batch.
int32_t most_queries(const Problem& problem, const gpu::DeviceProperties& device);

class Decoder {
 public:
  // What the pass has made of the caller's tensors.
  struct Operands {
    QueryRows q;
    CacheRows cache;
    Rows out;
    Statistics statistics;
  };

  // It serves the sequences with at most `most_queries` queries. The problem has scores, and
  // outlives it.
  Decoder(const Problem& problem, const gpu::DeviceProperties& device, int32_t most_queries);

  size_t workspace_bytes() const;

  void load(const gpu::DeviceScope& scope) const;
  // `workspace` is its own part of the caller's.
  void launch(const Operands& operands, const fulmen_arguments& a, void* workspace,
              uint32_t* counters) const;
};

}  // namespace fulmen::decode
