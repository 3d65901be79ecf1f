// Launches the decode kernels, for a whole problem or for the short sequences of a packed batch.
#pragma once

#include <cstddef>
#include <cstdint>

#include "decode/parameters.h"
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

  // With this for `most_queries` it is the only attention kernel. If it can, it then also clears
  // the tokens of no sequence, and reports in the status word.
  static constexpr int32_t kEverySequence = INT32_MAX;

  static bool can_tidy(const Problem& p) {
    return !p.has_entry_lengths() && !p.has_moved_tensors();
  }

  // It serves the sequences with at most `most_queries` queries. The problem outlives it.
  Decoder(const Problem& problem, const gpu::DeviceProperties& device, int32_t most_queries);

  const Config& config() const { return config_; }
  const gpu::Program& program() const { return program_; }
  size_t workspace_bytes() const;

  void load(const gpu::DeviceScope& scope) const;
  // The problem has scores. `workspace` is the decoder's own part of the caller's.
  void launch(const Operands& operands, const fulmen_arguments& a, void* workspace,
              uint32_t* counters) const;

 private:
  Cache cache(const fulmen_arguments& a) const;
  bool suits_tma(const CacheRows& rows) const;
  TensorMap map_of(const Rows& rows, const fulmen_layout& layout) const;

  const Problem& problem_;
  Config config_;
  gpu::Program program_;
  Sharing sharing_{};
  Guess guess_{};
  mutable gpu::Kernel kernel_;
};

}  // namespace fulmen::decode
