// weights, and the gradients of the biases and the sinks. They are computed after the attention
// kernels, which know nothing of them.
#pragma once

#include <optional>
#include <vector>

#include "gpu/score_sum.hpp"

namespace fulmen::gpu {

class OptionalResults {
 public:
  // What the attention kernels were given. In the forward pass, out and dout have no columns.
  struct Inputs {
    Rows q;
    Rows k;
    Rows v;
    Rows out;
    Rows dout;
    Statistics statistics;
    RowValues dlse;
    Geometry geometry;
    FeatureParameters features;
    CacheRows cache_rows;
  };

  // Without `with_dbias`, that result is left to the attention kernels.
  static bool are_wanted(const Problem& problem, bool with_dbias);

  OptionalResults(const Problem& problem, bool with_dbias, const DeviceProperties& device,
                  WorkspaceLayout& workspace);

  // Gives the forward pass room for the maximum and the sum, where the caller has not.
  void complete(Statistics& statistics, void* workspace) const;

  void load(const DeviceScope& scope) const;
  void run(const Inputs& inputs, const fulmen_arguments& arguments) const;

 private:
  void write_row_terms(const Inputs& inputs, sums::RowTerms* terms, void* stream) const;
  void sum_sinks(const Sum& sum, const sums::RowTerms* terms, const fulmen_arguments& a) const;

  const Problem& problem_;
  const DeviceProperties& device_;
  size_t terms_offset_;
  std::optional<size_t> max_offset_;
  std::optional<size_t> sum_offset_;
  std::vector<ScoreSum> score_sums_;
  std::optional<Sum> dsinks_;
  mutable RowKernels kernels_;
};

}  // namespace fulmen::gpu
