// The backward pass. A task holds one block of keys with their dk and dv, and streams the tiles of
// rows that see it past it. The blocks add to a tile's dq in order, so the result repeats bit for
// bit.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <new>

#include "cpu/pages.hpp"
#include "cpu/passes.hpp"
#include "cpu/tiles.hpp"
#include "plan/workspace.hpp"

namespace fulmen::cpu {
namespace {

// It follows from the problem's shape alone, so the result does not depend on the threads.
struct Tiling {
  int32_t rows;
  int32_t keys;  // A whole number of vectors.
};

// Larger blocks copy q and dout, and add to dq, less often; smaller ones occupy more threads.
Tiling choose_tiling(const Problem& problem) {
  constexpr int64_t kPlenty = 64;
  constexpr int64_t kEnough = 32;
  const auto blocks = [&](int32_t keys) {
    return WorkList::most_tiles(problem, Along::kKeys, keys);
  };
  int32_t keys = 256;
  if (blocks(keys) < kPlenty || problem.qk_dim + problem.v_dim > 256) keys = 128;
  if (blocks(keys) < kEnough) keys = 64;
  return {rows_per_tile(problem, 128), round_up(clamp(problem.keys, 1, keys), kLineFloats)};
}

// dp and delta nearly cancel, so both are summed in runs of this many terms: one long run of equal
// terms would round the same way at each.
constexpr int32_t kRun = 64;

// What the blocks share about one tile of rows.
struct alignas(16) Ledger {
  Span keys;                  // Every block that meets these takes a turn.
  std::atomic<int32_t> turn;  // The block that adds to dq next.
};

// What the tasks of one run share.
struct Job {
  const Problem& problem;
  const fulmen_arguments& arguments;
  const Kernels& kernels;
  Tiling tiling;
  const WorkList& row_tiles;
  Ledger* ledgers;
  RowTerms* terms;
  Tensor dq_sums;  // fp32: dq itself, or part of the workspace.
  Tensor q{problem.q, arguments.q};
  Tensor k{problem.k, arguments.k};
  Tensor v{problem.v, arguments.v};
  Tensor out{problem.out, arguments.out};
  Tensor dout{problem.dout, arguments.dout};
  Tensor dq{problem.dq, arguments.dq};
  Tensor dk{problem.dk, arguments.dk};
  Tensor dv{problem.dv, arguments.dv};
};

struct Scratch {
  Scratch(const Problem& problem, const Kernels& kernels, Tiling tiling, Arena& arena)
      : panel(kernels.panel_vectors * kernels.lanes),
        k_panels(kernels, arena, tiling.keys, problem.qk_dim),
        v_panels(kernels, arena, tiling.keys, problem.v_dim),
        dk_panels(kernels, arena, tiling.keys, problem.qk_dim),
        dv_panels(kernels, arena, tiling.keys, problem.v_dim),
        k(arena.matrix(tiling.keys, problem.qk_dim)),
        q(arena.matrix(tiling.rows, problem.qk_dim)),
        dout(arena.matrix(tiling.rows, problem.v_dim)),
        ds(arena.matrix(tiling.rows, tiling.keys)),
        staging(arena.matrix(panel, std::max(problem.qk_dim, problem.v_dim))),
        p(arena.floats(int64_t{tiling.rows} * panel)) {}

  int32_t panel;
  Panels k_panels;
  Panels v_panels;
  Panels dk_panels;
  Panels dv_panels;
  Matrix k;
  Matrix q;  // Once the tile's dk is done, its dq.
  Matrix dout;
  Matrix ds;
  Matrix staging;
  float* p;
};

// The shift and factor of a row's weights.
RowTerms read_statistics(const Job& job, const QueryTile& queries, int32_t row) {
  const Problem& problem = job.problem;
  const fulmen_arguments& a = job.arguments;
  if (queries.keys_of(row).empty()) return {};
  if (is_present(problem.row_max)) {
    const float max = a.row_max[queries.statistic(problem.row_max, row)];
    const float sum = a.row_sum[queries.statistic(problem.row_sum, row)];
    return sum == 0 || std::isinf(max) ? RowTerms{} : RowTerms{max, 1 / sum, 0};
  }
  const float lse = a.lse[queries.statistic(problem.lse, row)];
  return std::isinf(lse) ? RowTerms{} : RowTerms{lse, 1, 0};
}

// Fills in the terms and the ledger of a tile of rows, and its dq if no block will.
void prepare_rows(const Job& job, int64_t number, Arena arena) {
  const Problem& problem = job.problem;
  const Kernels& kernels = job.kernels;
  const Scratch scratch(problem, kernels, job.tiling, arena);
  QueryTile queries(problem, job.arguments, job.row_tiles.at(number));
  RowTerms* terms = job.terms + first_row_number(problem, queries.tile());
  for (int32_t row = 0; row < queries.count(); ++row) {
    terms[row] = read_statistics(job, queries, row);
    if (terms[row].factor == 0) queries.set_keys(row, {});
  }
  const Span keys = queries.keys_of_any({0, queries.count()});
  new (job.ledgers + number) Ledger{keys, keys.begin / job.tiling.keys};
  if (keys.empty()) {
    clear(scratch.q, {0, 1}, round_up(problem.qk_dim, kernels.lanes));
    kernels.store({scratch.q.data, 0}, nullptr, RowList(job.dq, queries, false).all());
    return;
  }

  // delta is summed in the order of dp, so the two cancel exactly where one key has all the weight.
  const RowList out(job.out, queries, true);
  const RowList dout(job.dout, queries, true);
  const int32_t columns = round_up(problem.v_dim, kernels.lanes);
  for (int32_t first = 0; first < queries.count(); first += kernels.lanes) {
    const int32_t count = std::min(kernels.lanes, queries.count() - first);
    kernels.load(out.part(first, count), scratch.staging);
    kernels.load(dout.part(first, count), scratch.dout);
    clear(scratch.staging, {count, kernels.lanes}, columns);
    clear(scratch.dout, {count, kernels.lanes}, columns);
    for (int32_t column = 0; column < columns; column += kRun) {
      std::array<float, kLineFloats> dots;
      kernels.dot_rows(scratch.staging.from(0, column), scratch.dout.from(0, column),
                       std::min(kRun, columns - column), dots.data());
      for (int32_t row = 0; row < count; ++row) terms[first + row].delta += dots[row];
    }
    for (int32_t row = first; row < first + count; ++row) {
      if (is_present(problem.dlse) && terms[row].factor != 0) {
        terms[row].delta -= job.arguments.dlse[queries.statistic(problem.dlse, row)];
      }
    }
  }
}

class Task {
 public:
  Task(const Job& job, const Tile& block, Arena arena)
      : job_(job),
        problem_(job.problem),
        kernels_(job.kernels),
        block_(block),
        keys_{static_cast<int32_t>(block.first), static_cast<int32_t>(block.first) + block.count},
        scratch_(job.problem, job.kernels, job.tiling, arena) {}

  void run() {
    scratch_.dk_panels.clear(block_.count);
    scratch_.dv_panels.clear(block_.count);
    // Last rows first: under a band, those are the ones that earlier blocks leave soonest or never
    // visit, so a block seldom waits for its turn.
    int64_t index = next_tile(std::numeric_limits<int64_t>::max());
    if (index != kNone) load_keys();
    while (index != kNone) {
      const int64_t next = next_tile(index);
      visit(index, next);
      index = next;
    }
    store(scratch_.dk_panels, job_.dk);
    store(scratch_.dv_panels, job_.dv);
  }

 private:
  static constexpr int64_t kNone = -1;

  Ledger& ledger_of(int64_t index) const {
    return job_.ledgers[job_.row_tiles.number_of(block_.segment, block_.kv_head, index)];
  }

  QueryTile queries_of(int64_t index) const {
    return {problem_, job_.arguments, job_.row_tiles.at(block_.segment, block_.kv_head, index)};
  }

  // The last tile of rows before `limit` in which this block takes a turn.
  int64_t next_tile(int64_t limit) const {
    const Span queries = block_.segment.band.queries_of_any(keys_);
    if (queries.empty()) return kNone;
    const int64_t group = problem_.group();
    const int64_t first = queries.begin * group / job_.tiling.rows;
    const int64_t end = ceil_div<int64_t>(queries.end * group, job_.tiling.rows);
    for (int64_t index = std::min(limit, end) - 1; index >= first; --index) {
      if (!intersect(ledger_of(index).keys, keys_).empty()) return index;
    }
    return kNone;
  }

  void load_keys() {
    const RowList k(job_.k, block_, keys_);
    const RowList v(job_.v, block_, keys_);
    const int32_t columns = round_up(problem_.qk_dim, kernels_.lanes);
    k_is_finite_ = kernels_.load(k.all(), scratch_.k);
    clear(scratch_.k, {block_.count, round_up(block_.count, kernels_.lanes)}, columns);
    Panels::for_each(kernels_, block_.count, [&](Span panel) {
      kernels_.transpose(scratch_.k.from(panel.begin, 0), panel.size(), columns,
                         scratch_.k_panels[panel]);
      scratch_.v_panels.load(v, panel, scratch_.staging);
    });
  }

  void visit(int64_t index, int64_t next) {
    Ledger& ledger = ledger_of(index);
    QueryTile queries = queries_of(index);
    const Tile& tile = queries.tile();
    const RowTerms* terms = job_.terms + first_row_number(problem_, tile);
    for (int32_t row = 0; row < tile.count; ++row) {
      if (terms[row].factor == 0) queries.set_keys(row, {});
    }
    const bool q_is_finite = kernels_.load(RowList(job_.q, queries, true).all(), scratch_.q);
    const bool dout_is_finite =
        kernels_.load(RowList(job_.dout, queries, true).all(), scratch_.dout);

    wishes_.clear();
    if (next != kNone) {
      const QueryTile coming = queries_of(next);
      wishes_.add(RowList(job_.q, coming, true));
      wishes_.add(RowList(job_.dout, coming, true));
    }

    const Span keys = intersect(ledger.keys, keys_);
    Panels::for_each(kernels_, block_.count, [&](Span panel) {
      if (intersect(keys_of(panel), keys).empty()) return;
      const Span rows = queries.rows_of_any(keys_of(panel));
      clear(scratch_.ds.from(0, panel.begin), {0, rows.begin}, panel.size());
      clear(scratch_.ds.from(0, panel.begin), {rows.end, tile.count}, panel.size());
      if (!rows.empty()) differentiate(queries, terms, rows, panel, q_is_finite && dout_is_finite);
    });

    // Not sooner, because the block before this one may have been writing them.
    const RowList sums(ledger.keys.size() > keys.size() ? job_.dq_sums : job_.dq, queries, false);
    wishes_.add(sums);
    const Sight sight = queries.sight(0, keys.begin, queries.keys_of_all({0, tile.count}));
    kernels_.multiply({.c = scratch_.q,
                       .a = scratch_.ds.from(0, keys.begin - keys_.begin),
                       .b = scratch_.k.from(keys.begin - keys_.begin, 0),
                       .rows = tile.count,
                       .columns = round_up(problem_.qk_dim, kernels_.lanes),
                       .depth = keys.size(),
                       .only = k_is_finite_ || sight.clear.covers(keys) ? nullptr : &sight,
                       .queries = Product::Queries::kAlongRows,
                       .lookahead = wishes_.lookahead()});
    add_to_dq(queries, sums, ledger);
  }

  // Keys lie along the lanes: s = q k^T, dp = dout v^T, dv^T += dout^T p and dk^T += q^T ds.
  void differentiate(const QueryTile& queries, const RowTerms* terms, Span rows, Span panel,
                     bool finite) {
    const Matrix q = scratch_.q.from(rows.begin, 0);
    const Matrix dout = scratch_.dout.from(rows.begin, 0);
    const Matrix p{scratch_.p, panel.size()};
    const Matrix ds = scratch_.ds.from(rows.begin, panel.begin);
    const Sight sight = queries.sight(rows.begin, keys_of(panel).begin, queries.keys_of_all(rows));
    const auto dots = [&](Matrix c, Matrix a, const Panels& b, Span columns) {
      kernels_.multiply({.c = c,
                         .a = a.from(0, columns.begin),
                         .b = b[panel].from(columns.begin, 0),
                         .rows = rows.size(),
                         .columns = panel.size(),
                         .depth = columns.size(),
                         .accumulate = columns.begin > 0,
                         .lookahead = wishes_.lookahead()});
    };
    const auto gather = [&](const Panels& c, Matrix a, Matrix weights, int32_t dim) {
      kernels_.multiply({.c = c[panel],
                         .a = a,
                         .b = weights,
                         .rows = dim,
                         .columns = panel.size(),
                         .depth = rows.size(),
                         .transpose_a = true,
                         .accumulate = true,
                         .only = finite || sight.clear.covers(keys_of(panel)) ? nullptr : &sight,
                         .queries = Product::Queries::kAlongDepth,
                         .lookahead = wishes_.lookahead()});
    };
    dots(p, q, scratch_.k_panels, {0, problem_.qk_dim});
    for (int32_t column = 0; column < problem_.v_dim; column += kRun) {
      dots(ds, dout, scratch_.v_panels, {column, std::min(column + kRun, problem_.v_dim)});
    }
    kernels_.differentiate({p, rows.size(), panel.size(), problem_.scale, sight},
                           terms + rows.begin, ds);
    gather(scratch_.dv_panels, dout, p, problem_.v_dim);
    gather(scratch_.dk_panels, q, ds, problem_.qk_dim);
  }

  // The first block to take a turn reads no sums, and the last writes dq in their place.
  void add_to_dq(const QueryTile& queries, const RowList& sums, Ledger& ledger) const {
    const auto mine = static_cast<int32_t>(block_.index);
    wait_for_turn(ledger.turn, mine);
    if (ledger.keys.begin < keys_.begin) kernels_.add(sums.all(), scratch_.q);
    if (ledger.keys.end > keys_.end) {
      kernels_.store(scratch_.q, nullptr, sums.all());
    } else {
      kernels_.store(scratch_.q, nullptr, RowList(job_.dq, queries, false).all());
    }
    ledger.turn.store(mine + 1, std::memory_order_release);
  }

  void store(const Panels& gradient, const Tensor& tensor) const {
    const RowList rows(tensor, block_, keys_);
    Panels::for_each(kernels_, block_.count, [&](Span panel) {
      gradient.unpack(panel, scratch_.staging);
      kernels_.store(scratch_.staging, nullptr, rows.part(panel.begin, panel.size()));
    });
  }

  Span keys_of(Span panel) const { return {keys_.begin + panel.begin, keys_.begin + panel.end}; }

  const Job& job_;
  const Problem& problem_;
  const Kernels& kernels_;
  Tile block_;
  Span keys_;
  Scratch scratch_;
  Wishes wishes_;
  bool k_is_finite_ = true;
};

class BackwardPlan final : public Plan {
 public:
  BackwardPlan(const Problem& problem, const Kernels& kernels)
      : Plan(problem), kernels_(kernels), tiling_(choose_tiling(problem)) {
    const int64_t tiles = WorkList::most_tiles(problem, Along::kRows, tiling_.rows);
    const int64_t blocks = WorkList::most_tiles(problem, Along::kKeys, tiling_.keys);
    crew_ = choose_crew(problem, std::max(tiles, blocks));
    Arena arena;
    const Scratch measured(problem, kernels, tiling_, arena);
    scratch_bytes_ = arena.bytes();
    scratch_ = layout_.reserve({crew_.workers, scratch_bytes_});
    row_table_ = layout_.reserve({WorkList::table_entries(problem), sizeof(int64_t)});
    key_table_ = layout_.reserve({WorkList::table_entries(problem), sizeof(int64_t)});
    ledgers_ = layout_.reserve({tiles, sizeof(Ledger)});
    terms_ = layout_.reserve({problem.batch, problem.queries, problem.heads, sizeof(RowTerms)});
    if (sums_in_workspace()) {
      dq_sums_ = layout_.reserve(
          {problem.batch, problem.queries, problem.heads, problem.qk_dim, sizeof(float)});
    }
  }

  PlanSummary summary() const override {
    return {"cpu", concat(kernels_.name, " backward, ", describe(crew_)), "",
            tokens_in(problem(), tiling_.rows), tiling_.keys};
  }

  size_t workspace_bytes() const override { return layout_.bytes(); }

  void run(const fulmen_arguments& arguments) const override {
    const WorkList tiles(problem(), arguments, Along::kRows, tiling_.rows,
                         workspace_at<int64_t>(arguments, row_table_));
    const WorkList blocks(problem(), arguments, Along::kKeys, tiling_.keys,
                          workspace_at<int64_t>(arguments, key_table_));
    const Job job{problem(),
                  arguments,
                  kernels_,
                  tiling_,
                  tiles,
                  workspace_at<Ledger>(arguments, ledgers_),
                  workspace_at<RowTerms>(arguments, terms_),
                  dq_sums(arguments)};
    const auto arena = [&](int32_t worker) {
      return Arena(workspace_at<float>(arguments, scratch_ + worker * scratch_bytes_));
    };
    touch_pages(
        crew_, arguments,
        {{problem().dq, arguments.dq}, {problem().dk, arguments.dk}, {problem().dv, arguments.dv}});
    for_each_task(crew_, arguments, tiles.size(),
                  [&](int32_t worker, int64_t task) { prepare_rows(job, task, arena(worker)); });
    for_each_task(crew_, arguments, blocks.size(), [&](int32_t worker, int64_t task) {
      Task(job, blocks.at(task), arena(worker)).run();
    });
  }

 private:
  bool sums_in_workspace() const {
    return problem().dq.dtype != FULMEN_FLOAT32 && problem().keys > tiling_.keys;
  }

  Tensor dq_sums(const fulmen_arguments& arguments) const {
    if (!sums_in_workspace()) return {problem().dq, arguments.dq};
    fulmen_layout layout = problem().dq;
    layout.dtype = FULMEN_FLOAT32;
    int64_t stride = layout.shape[kBatch] == 0 ? 0 : 1;
    for (const Axis axis : {kDim, kToken, kHead, kBatch}) {
      layout.strides[axis] = stride;
      stride *= layout.shape[axis];
    }
    return {layout, workspace_at<float>(arguments, dq_sums_)};
  }

  const Kernels& kernels_;
  Tiling tiling_;
  Crew crew_{};
  WorkspaceLayout layout_;
  int64_t scratch_bytes_ = 0;  // Of each worker.
  size_t scratch_ = 0;
  size_t row_table_ = 0;
  size_t key_table_ = 0;
  size_t ledgers_ = 0;
  size_t terms_ = 0;
  size_t dq_sums_ = 0;
};

}  // namespace

std::unique_ptr<Plan> make_backward_plan(const Problem& problem, const Kernels& kernels) {
  return std::make_unique<BackwardPlan>(problem, kernels);
}

}  // namespace fulmen::cpu
