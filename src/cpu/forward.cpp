// The forward pass. A task holds one tile of rows and streams the keys that they see past it.
#include <algorithm>
#include <cmath>
#include <limits>

#include "cpu/pages.hpp"
#include "cpu/passes.hpp"
#include "cpu/tiles.hpp"
#include "plan/workspace.hpp"

namespace fulmen::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// It follows from the problem's shape alone, so the result does not depend on the threads.
struct Tiling {
  int32_t rows;
  int32_t keys;
  int32_t splits;  // The tasks that share the keys of one tile of rows.
};

// Larger tiles copy k and v less often; smaller ones give more threads something to do.
Tiling choose_tiling(const Problem& problem) {
  constexpr int64_t kPlenty = 64;
  constexpr int64_t kEnough = 32;
  constexpr int32_t kKeysPerSplit = 512;
  const auto tiles = [&](int32_t rows) {
    return WorkList::most_tiles(problem, Along::kRows, rows_per_tile(problem, rows));
  };
  int32_t rows = 256;
  if (tiles(rows) < kPlenty || problem.qk_dim + problem.v_dim > 256) rows = 128;
  if (tiles(rows) < kEnough) rows = 64;
  int64_t splits = 1;
  if (tiles(rows) > 0 && tiles(rows) <= kEnough) {
    splits = clamp<int64_t>(problem.keys / kKeysPerSplit, 1, 2 * kPlenty / tiles(rows));
  }
  return {rows_per_tile(problem, rows), clamp(problem.keys, 1, 128), static_cast<int32_t>(splits)};
}

// Up to this many rows would leave so many lanes idle that it is quicker to transpose k.
int32_t few_rows(const Kernels& kernels) { return kernels.lanes * 3 / 4; }

// What the tasks of one run share.
struct Job {
  const Problem& problem;
  const fulmen_arguments& arguments;
  const Kernels& kernels;
  Tiling tiling;
  float* partials;  // If keys are split: a Partial for each row and split.
  Tensor q{problem.q, arguments.q};
  Tensor k{problem.k, arguments.k};
  Tensor v{problem.v, arguments.v};
  Tensor out{problem.out, arguments.out};
};

// One row's result over one split of its keys: these, and then the undivided output.
enum Partial { kPartialMax, kPartialSum, kPartialOut };

struct Scratch {
  Scratch(const Problem& problem, const Kernels& kernels, Tiling tiling, Arena& arena)
      : panel(kernels.panel_vectors * kernels.lanes),
        q_panels(kernels, arena, tiling.rows, problem.qk_dim),
        o_panels(kernels, arena, tiling.rows, problem.v_dim),
        q(arena.matrix(few_rows(kernels), problem.qk_dim)),
        o(arena.matrix(panel, problem.v_dim)),
        k(arena.matrix(std::max(tiling.keys, panel), problem.qk_dim)),
        v(arena.matrix(tiling.keys, problem.v_dim)),
        s(arena.floats(int64_t{round_up(tiling.keys, kLineFloats)} * panel)),
        softmax{arena.floats(tiling.rows), arena.floats(tiling.rows), arena.floats(tiling.rows)} {}

  int32_t panel;
  Panels q_panels;
  Panels o_panels;
  Matrix q;
  Matrix o;
  Matrix k;
  Matrix v;
  float* s;
  Softmax softmax;
};

class Task {
 public:
  Task(const Job& job, const Tile& tile, Arena arena)
      : job_(job),
        problem_(job.problem),
        kernels_(job.kernels),
        queries_(job.problem, job.arguments, tile),
        scratch_(job.problem, job.kernels, job.tiling, arena) {}

  void attend(int32_t split) {
    const int32_t lanes = round_up(queries_.count(), kernels_.lanes);
    std::fill_n(scratch_.softmax.max, lanes, -kInfinity);
    std::fill_n(scratch_.softmax.sum, lanes, 0.0F);
    if (queries_.count() <= few_rows(kernels_)) {
      attend_few_rows(split);
    } else {
      attend_panels(split);
    }
  }

  // Joins the splits of each row, in order.
  void merge() {
    const RowList out(job_.out, queries_, false);
    for (int32_t row = 0; row < queries_.count(); ++row) {
      float max = -kInfinity;
      for (int32_t split = 0; split < job_.tiling.splits; ++split) {
        max = std::max(max, partial(row, split)[kPartialMax]);
      }
      const float shift = max == -kInfinity ? 0 : max;
      float sum = 0;
      float* o = scratch_.o.data;
      clear(scratch_.o, {0, 1}, round_up(problem_.v_dim, kernels_.lanes));
      for (int32_t split = 0; split < job_.tiling.splits; ++split) {
        const float* part = partial(row, split);
        const float weight = std::exp(part[kPartialMax] - shift);
        sum += weight * part[kPartialSum];
        for (int32_t d = 0; d < problem_.v_dim; ++d) o[d] += weight * part[kPartialOut + d];
      }
      scratch_.softmax.max[row] = max;
      scratch_.softmax.sum[row] = sum;
      write_results(out, {row, row + 1});
    }
  }

 private:
  // Queries lie along the lanes: s^T = k q^T and o^T += v^T p^T, so k and v are only copied.
  void attend_panels(int32_t split) {
    struct Panel {
      Span rows;
      Span any;
      Span all;
    };
    std::array<Panel, kMaxTile / 4> panels;
    int32_t count = 0;
    const RowList q(job_.q, queries_, true);
    Panels::for_each(kernels_, queries_.count(), [&](Span rows) {
      panels[count++] = {rows, queries_.keys_of_any(rows), queries_.keys_of_all(rows)};
      scratch_.q_panels.load(q, rows, scratch_.k);
    });
    scratch_.o_panels.clear(queries_.count());

    const RowList out(job_.out, queries_, false);
    const Span mine = keys_of_split(split);
    Wishes wishes;
    for (int32_t first = mine.begin; first < mine.end; first += job_.tiling.keys) {
      const Span tile = tile_at(first, mine);
      kernels_.load(rows_of(job_.k, tile).all(), scratch_.k);
      const bool finite = kernels_.load(rows_of(job_.v, tile).all(), scratch_.v);
      wishes.clear();
      wishes.add(rows_of(job_.k, tile_at(tile.end, mine)));
      wishes.add(rows_of(job_.v, tile_at(tile.end, mine)));
      if (tile.end == mine.end) wishes.add(out);
      for (int32_t i = 0; i < count; ++i) {
        const auto [rows, any, all] = panels[i];
        const Span keys = intersect(tile, any);
        if (keys.empty()) continue;
        const Matrix s{scratch_.s, rows.size()};
        const Sight sight = queries_.sight(rows.begin, keys.begin, all);
        const Softmax softmax = softmax_from(rows.begin);
        kernels_.multiply({.c = s,
                           .a = scratch_.k.from(keys.begin - first, 0),
                           .b = scratch_.q_panels[rows],
                           .rows = keys.size(),
                           .columns = rows.size(),
                           .depth = problem_.qk_dim,
                           .lookahead = wishes.lookahead()});
        kernels_.absorb_columns({s, rows.size(), keys.size(), problem_.scale, sight}, softmax);
        kernels_.multiply({.c = scratch_.o_panels[rows],
                           .a = scratch_.v.from(keys.begin - first, 0),
                           .b = s,
                           .rows = problem_.v_dim,
                           .columns = rows.size(),
                           .depth = keys.size(),
                           .transpose_a = true,
                           .accumulate = true,
                           .shrink = softmax.shrink,
                           .only = finite || all.covers(keys) ? nullptr : &sight,
                           .queries = Product::Queries::kAlongColumns,
                           .lookahead = wishes.lookahead()});
      }
    }

    for (int32_t i = 0; i < count; ++i) {
      scratch_.o_panels.unpack(panels[i].rows, scratch_.o);
      deliver(out, intersect(panels[i].rows, {0, queries_.count()}), split);
    }
  }

  // Keys lie along the lanes: s = q k^T and o += p v. The scores have the same bits either way.
  void attend_few_rows(int32_t split) {
    const Span rows{0, queries_.count()};
    const Span all = queries_.keys_of_all(rows);
    const int32_t columns = round_up(problem_.v_dim, kernels_.lanes);
    kernels_.load(RowList(job_.q, queries_, true).all(), scratch_.q);
    clear(scratch_.o, rows, columns);

    const Span mine = keys_of_split(split);
    for (int32_t first = mine.begin; first < mine.end; first += job_.tiling.keys) {
      const Span keys = tile_at(first, mine);
      const Matrix s{scratch_.s, round_up(keys.size(), kernels_.lanes)};
      const Sight sight = queries_.sight(0, first, all);
      const RowList v = rows_of(job_.v, keys);
      kernels_.dot_keys(scratch_.q, rows.size(), rows_of(job_.k, keys).all(), v.all(), s);
      kernels_.absorb_rows({s, rows.size(), keys.size(), problem_.scale, sight}, scratch_.softmax);
      for (int32_t row = 0; row < rows.end; ++row) {
        const float shrink = scratch_.softmax.shrink[row];
        if (shrink == 1) continue;
        for (int32_t d = 0; d < columns; ++d) scratch_.o.row(row)[d] *= shrink;
      }
      if (all.covers(keys)) {
        const RowList next = rows_of(job_.k, tile_at(keys.end, mine));
        kernels_.add_values(s, rows.size(), v.all(), next.all(), scratch_.o);
        continue;
      }
      const bool finite = kernels_.load(v.all(), scratch_.v);
      kernels_.multiply({.c = scratch_.o,
                         .a = s,
                         .b = scratch_.v,
                         .rows = rows.size(),
                         .columns = columns,
                         .depth = keys.size(),
                         .accumulate = true,
                         .only = finite ? nullptr : &sight,
                         .queries = Product::Queries::kAlongRows});
    }
    deliver(RowList(job_.out, queries_, false), rows, split);
  }

  // Whole tiles of the keys that some row sees, so the lanes past a short tile are always hidden.
  Span keys_of_split(int32_t split) const {
    const Span hull = queries_.keys_of_any({0, queries_.count()});
    const int64_t tiles = ceil_div(hull.size(), job_.tiling.keys);
    const auto start = [&](int32_t i) {
      return hull.begin + static_cast<int32_t>(tiles * i / job_.tiling.splits) * job_.tiling.keys;
    };
    return intersect({start(split), start(split + 1)}, hull);
  }

  Span tile_at(int32_t first, Span keys) const {
    return intersect({first, first + job_.tiling.keys}, keys);
  }

  RowList rows_of(const Tensor& tensor, Span keys) const { return {tensor, queries_.tile(), keys}; }

  Softmax softmax_from(int32_t row) const {
    const Softmax& all = scratch_.softmax;
    return {all.max + row, all.sum + row, all.shrink + row};
  }

  float* partial(int32_t row, int32_t split) const {
    const int64_t number = first_row_number(problem_, queries_.tile()) + row;
    return job_.partials + (number * job_.tiling.splits + split) * (kPartialOut + problem_.v_dim);
  }

  // scratch_.o holds the undivided output of these rows.
  void deliver(const RowList& out, Span rows, int32_t split) const {
    if (job_.tiling.splits == 1) {
      write_results(out, rows);
      return;
    }
    for (int32_t row = rows.begin; row < rows.end; ++row) {
      float* part = partial(row, split);
      part[kPartialMax] = scratch_.softmax.max[row];
      part[kPartialSum] = scratch_.softmax.sum[row];
      std::copy_n(scratch_.o.row(row - rows.begin), problem_.v_dim, part + kPartialOut);
    }
  }

  void write_results(const RowList& out, Span rows) const {
    const fulmen_arguments& a = job_.arguments;
    float* divisors = scratch_.softmax.shrink;
    for (int32_t row = rows.begin; row < rows.end; ++row) {
      const float sum = scratch_.softmax.sum[row];
      // The running maximum may have passed over a NaN, but the sum has not.
      const float max = std::isnan(sum) ? sum : scratch_.softmax.max[row];
      divisors[row] = sum == 0 ? 1 : sum;
      if (is_present(problem_.lse)) {
        a.lse[queries_.statistic(problem_.lse, row)] = max + std::log(divisors[row]);
      }
      if (is_present(problem_.row_max)) a.row_max[queries_.statistic(problem_.row_max, row)] = max;
      if (is_present(problem_.row_sum)) a.row_sum[queries_.statistic(problem_.row_sum, row)] = sum;
    }
    kernels_.store(scratch_.o, divisors + rows.begin, out.part(rows.begin, rows.size()));
  }

  const Job& job_;
  const Problem& problem_;
  const Kernels& kernels_;
  QueryTile queries_;
  Scratch scratch_;
};

class ForwardPlan final : public Plan {
 public:
  ForwardPlan(const Problem& problem, const Kernels& kernels)
      : Plan(problem), kernels_(kernels), tiling_(choose_tiling(problem)) {
    const int64_t tiles = WorkList::most_tiles(problem, Along::kRows, tiling_.rows);
    crew_ = choose_crew(problem, tiles * tiling_.splits);
    Arena arena;
    const Scratch measured(problem, kernels, tiling_, arena);
    scratch_bytes_ = arena.bytes();
    scratch_ = layout_.reserve({crew_.workers, scratch_bytes_});
    table_ = layout_.reserve({WorkList::table_entries(problem), sizeof(int64_t)});
    if (tiling_.splits > 1) {
      partials_ = layout_.reserve({problem.batch, problem.queries, problem.heads, tiling_.splits,
                                   kPartialOut + problem.v_dim, sizeof(float)});
    }
  }

  PlanSummary summary() const override {
    const std::string splits =
        tiling_.splits > 1 ? concat(", ", tiling_.splits, " key splits") : "";
    return {"cpu", concat(kernels_.name, " forward", splits, ", ", describe(crew_)), "",
            tokens_in(problem(), tiling_.rows), tiling_.keys};
  }

  size_t workspace_bytes() const override { return layout_.bytes(); }

  void run(const fulmen_arguments& arguments) const override {
    const Job job{problem(), arguments, kernels_, tiling_,
                  workspace_at<float>(arguments, partials_)};
    const WorkList tiles(problem(), arguments, Along::kRows, tiling_.rows,
                         workspace_at<int64_t>(arguments, table_));
    const auto arena = [&](int32_t worker) {
      return Arena(workspace_at<float>(arguments, scratch_ + worker * scratch_bytes_));
    };
    touch_pages(crew_, arguments, {{problem().out, arguments.out}});
    // Under a causal mask the last tiles are the longest, so they go first.
    const int64_t tasks = tiles.size() * tiling_.splits;
    for_each_task(crew_, arguments, tasks, [&](int32_t worker, int64_t task) {
      const Tile tile = tiles.at(tiles.size() - 1 - task % tiles.size());
      Task(job, tile, arena(worker)).attend(static_cast<int32_t>(task / tiles.size()));
    });
    if (tiling_.splits == 1) return;
    for_each_task(crew_, arguments, tiles.size(), [&](int32_t worker, int64_t task) {
      Task(job, tiles.at(task), arena(worker)).merge();
    });
  }

 private:
  const Kernels& kernels_;
  Tiling tiling_;
  Crew crew_{};
  WorkspaceLayout layout_;
  int64_t scratch_bytes_ = 0;  // Of each worker.
  size_t scratch_ = 0;
  size_t table_ = 0;
  size_t partials_ = 0;
};

}  // namespace

std::unique_ptr<Plan> make_forward_plan(const Problem& problem, const Kernels& kernels) {
  return std::make_unique<ForwardPlan>(problem, kernels);
}

}  // namespace fulmen::cpu
