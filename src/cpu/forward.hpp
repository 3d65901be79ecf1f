// What the forward pass's plan shares with its tasks.
#pragma once

#include "cpu/window.hpp"

namespace fulmen::cpu::forward {

// What could change a result follows from the problem's shape alone, and not from the threads.
struct Tiling {
  int32_t rows;
  int32_t keys;
  int32_t splits;  // The most runs that the keys of one tile of rows are cut into.
  bool shares;     // Whether each run is a task of its own. It does not change a result.
  int32_t gang;    // The most heads of k that a task with few rows takes. Nor does that.
  int32_t parts;   // The most tasks that one of the last tiles is cut into. Nor does that.
};

constexpr int32_t kKeysPerSplit = 512;

// What the tasks of one run share.
struct Job {
  const Extras& extras;
  Tiling tiling;
  float* partials;  // If tasks share tiles: a Partial for each row and split.
  RowTerms* terms;  // If the weights are wanted: those of each row.
  Inputs inputs{extras.problem, extras.arguments};
  Tensor out{.front = {extras.problem.out, extras.arguments.out},
             .moved = extras.problem.moved(extras.arguments).out};
};

// One row's result over one split of its keys: these, and then the undivided output.
enum Partial { kPartialMax, kPartialSum, kPartialOut };

// Of a whole sequence. A long one's last rows take the same way as the others, wherever tiles end.
inline bool has_few_rows(const Extras& extras, const Tile& tile) {
  return tile.first == 0 && tile.count <= few_rows(extras.kernels) &&
         extras.kernels_for(tile.segment).pairs == nullptr;
}

// Whether a few rows can read k and v where they lie.
inline bool reads_in_place(const Problem& problem) {
  return !problem.has_tails() && !is_eight_bit(problem.kv_dtype) && !problem.rotates_keys();
}

int64_t scratch_bytes(const Problem& problem, const Kernels& kernels, Tiling tiling);

// Into how many runs the keys of a segment's tiles are cut.
int32_t count_splits(const Problem& problem, Tiling tiling, const Segment& segment);

// To one split if tasks share tiles, and otherwise to all.
void attend(const Job& job, const Tile& tile, int32_t split, Arena arena);
// If tasks share a tile of several splits, once they all have ended.
void merge(const Job& job, const Tile& tile, Arena arena);

}  // namespace fulmen::cpu::forward
