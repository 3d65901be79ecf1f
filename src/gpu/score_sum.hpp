// Plans and launches the kernel that sums P or dS into one result.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "gpu/sum.hpp"

namespace fulmen::gpu {

// For the tests to compile: each shape, type and pass, and each feature.
std::vector<Program> sample_sum_programs(const std::string& arch);

class ScoreSum {
 public:
  struct Result {
    fulmen_layout fulmen_problem::*layout;
    void* fulmen_arguments::*data;
    float factor;
  };

  // The result is present, and not empty.
  ScoreSum(const Result& result, const Problem& problem, const DeviceProperties& device,
           WorkspaceLayout& workspace);

  void load(const DeviceScope& scope, const DeviceProperties& device) const;
  // `parameters` holds what all the results have in common.
  void run(const RowKernels& kernels, sums::ScoreParameters parameters,
           const fulmen_arguments& arguments) const;

 private:
  // How the blocks share the scores. There are none if there are no scores.
  struct Grid {
    std::array<sums::Axis, 4> axes{};
    uint32_t blocks = 0;
    int32_t parts = 0;
  };

  static Grid make_grid(const fulmen_layout& layout, const sums::Config& config,
                        const Problem& problem, const DeviceProperties& device);

  void* fulmen_arguments::*data_;
  fulmen_layout layout_;
  sums::Config config_;
  Grid grid_;
  Sum sum_;
  mutable Kernel kernel_;
};

}  // namespace fulmen::gpu
