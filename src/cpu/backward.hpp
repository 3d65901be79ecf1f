// What the steps of the backward pass share.
#pragma once

#include <algorithm>
#include <atomic>

#include "cpu/summands.hpp"
#include "cpu/window.hpp"

namespace fulmen::cpu::backward {

// It follows from the problem's shape alone, so the result does not depend on the threads.
struct Tiling {
  int32_t rows;
  int32_t keys;  // A whole number of vectors.
};

// What the blocks share about one tile of rows.
struct alignas(16) Ledger {
  Span keys;  // A block takes a turn if the tile map leaves it some of these. The end ones do.
  std::atomic<int32_t> turn;  // The block that adds to dq next.
};

// What the tasks of one run share.
struct Job {
  const Extras& extras;
  Tiling tiling;
  const WorkList& row_tiles;
  Ledger* ledgers;
  RowTerms* terms;
  Tensor dq_sums;  // fp32 with no tail: dq itself, or part of the workspace.
  const Problem& problem = extras.problem;
  const fulmen_arguments& arguments = extras.arguments;
  const Kernels& kernels = extras.kernels;
  Inputs inputs{problem, arguments};
  Tensor out{{problem.out, arguments.out}};
  Tensor dq{{problem.dq, arguments.dq}, {problem.dq_tail, arguments.dq_tail}};
  Tensor dk{{problem.dk, arguments.dk}, {problem.dk_tail, arguments.dk_tail}};
  Tensor dv{{problem.dv, arguments.dv}};
};

struct Scratch {
  Scratch(const Problem& problem, const Kernels& kernels, Tiling tiling, Arena& arena)
      : panel(widest_panel(kernels)),
        k_panels(kernels, arena, tiling.keys, problem.qk_dim),
        v_panels(kernels, arena, tiling.keys, problem.v_dim),
        dk_panels(kernels, arena, tiling.keys, problem.qk_dim),
        dv_panels(kernels, arena, tiling.keys, problem.v_dim),
        k(kernels, arena, Summands::Side::kRight, tiling.keys, problem.qk_dim, qk_columns(problem),
          tiling.rows),
        q(kernels, arena, Summands::Side::kLeft, tiling.rows, problem.qk_dim, qk_columns(problem),
          panel),
        dout(kernels, arena, Summands::Side::kLeft, tiling.rows, problem.v_dim, problem.v_dim,
             panel),
        dp(arena.matrix(kernels.pairs != nullptr ? tiling.rows : 0, kPairedRun)),
        ds(arena.matrix(tiling.rows, tiling.keys)),
        staging(arena.matrix(panel, std::max(qk_columns(problem), problem.v_dim))),
        p(arena.matrix(tiling.rows, needs_windows(problem) ? tiling.keys : panel)),
        cap_derivative(problem.softcap != 0 ? arena.matrix(Window::kStrip, tiling.keys) : Matrix{}),
        wishes(arena, 3 * tiling.rows) {}

  int32_t panel;
  Panels k_panels;
  Panels v_panels;
  Panels dk_panels;
  Panels dv_panels;
  Summands k;
  Summands q;  // Once the tile's dk is done, its values are the tile's dq.
  Summands dout;
  Matrix dp;  // Of one panel, with paired kernels. Otherwise it lies in ds.
  Matrix ds;
  Matrix staging;
  Matrix p;
  Matrix cap_derivative;
  Wishes wishes;
};

// Writes a block's dk and dv, and takes its turns at dq.
void run_block(const Job& job, const Tile& block, Arena arena);

}  // namespace fulmen::cpu::backward
