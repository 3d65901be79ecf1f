// The optional results over the scores: weights, and the gradients of the biases.
//
// Each recomputes its scores in a step of its own. A task owns a tile of the result and visits all
// that is summed into it, so the order is fixed and nothing of the unsummed size is held.
#pragma once

#include "cpu/window.hpp"
#include "plan/workspace.hpp"

namespace fulmen::cpu {

class ScoreSums {
 public:
  enum class Kind { kWeights, kBiasGradient, kTableGradient };

  // How the result is cut up. A table is one tile of one row for each sequence and head.
  struct Shape {
    Kind kind;
    fulmen_layout layout;  // Of rank 4.
    float scale;
    int32_t rows;  // Of a tile of the result.
    int32_t columns;
    int64_t tiles;
    int32_t splits;  // The tasks that share one tile, where there are few.
  };

  // Nothing is reserved or run if `result` is absent. `scale` multiplies it.
  ScoreSums(const Problem& problem, const Kernels& kernels, Kind kind, const fulmen_layout& result,
            float scale, WorkspaceLayout& workspace);

  // `terms` holds every row, in the order of first_row_number().
  void run(const Extras& extras, const RowTerms* terms, void* result) const;

 private:
  Shape shape_{};
  Crew crew_{};
  int64_t scratch_bytes_ = 0;  // Of each worker.
  int64_t partial_bytes_ = 0;  // Of each task, or 0 if its sums stay in scratch.
  size_t scratch_ = 0;
  size_t partials_ = 0;
};

}  // namespace fulmen::cpu
