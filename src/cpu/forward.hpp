// What the forward pass's plan shares with its tasks.
#pragma once

#include "cpu/window.hpp"

namespace fulmen::cpu::forward {

// It follows from the problem's shape alone, so the result does not depend on the threads.
struct Tiling {
  int32_t rows;
  int32_t keys;
  int32_t splits;  // The tasks that share the keys of one tile of rows.
};

// What the tasks of one run share.
struct Job {
  const Extras& extras;
  Tiling tiling;
  float* partials;  // If keys are split: a Partial for each row and split.
  RowTerms* terms;  // If the weights are wanted: those of each row.
  Inputs inputs{extras.problem, extras.arguments};
  Tensor out{{extras.problem.out, extras.arguments.out}};
};

// One row's result over one split of its keys: these, and then the undivided output.
enum Partial { kPartialMax, kPartialSum, kPartialOut };

int64_t scratch_bytes(const Problem& problem, const Kernels& kernels, Tiling tiling);

void attend(const Job& job, const Tile& tile, int32_t split, Arena arena);
// Once every split has been attended to, if there are several.
void merge(const Job& job, const Tile& tile, Arena arena);

}  // namespace fulmen::cpu::forward
