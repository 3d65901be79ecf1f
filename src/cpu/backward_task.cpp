// A task of the backward pass holds one block of keys with their dk and dv, and streams the tiles
// of rows that see it past it. The blocks add to a tile's dq in order, so the result repeats bit
// for bit.
#include <limits>

#include "cpu/backward.hpp"

namespace fulmen::cpu::backward {
namespace {

class Task {
 public:
  Task(const Job& job, const Tile& block, Arena arena)
      : job_(job),
        problem_(job.problem),
        kernels_(job.extras.kernels_for(block.segment)),
        block_(block),
        keys_{static_cast<int32_t>(block.first), static_cast<int32_t>(block.first) + block.count},
        scratch_(job.problem, kernels_, job.tiling, arena) {}

  void run() {
    const Multiplier multiplier(kernels_);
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

  Tile rows_at(int64_t index) const {
    return job_.row_tiles.at(block_.segment, block_.kv_head, index);
  }

  QueryTile queries_of(int64_t index) const { return {problem_, job_.arguments, rows_at(index)}; }

  // `keys`, without those at either end at which no block takes a turn in a tile of rows.
  Span trim(int64_t index, Span keys) const {
    keys = intersect(ledger_of(index).keys, keys);
    if (keys.empty() || !problem_.is_mapped()) return keys;
    return job_.extras.map.trim(patch_of(problem_, rows_at(index)), keys);
  }

  // The last tile of rows before `limit` in which this block takes a turn.
  int64_t next_tile(int64_t limit) const {
    const Span queries = block_.segment.band.queries_of_any(keys_);
    if (queries.empty()) return kNone;
    const int64_t group = problem_.group();
    const int64_t first = queries.begin * group / job_.tiling.rows;
    const int64_t end = ceil_div<int64_t>(queries.end * group, job_.tiling.rows);
    for (int64_t index = std::min(limit, end) - 1; index >= first; --index) {
      if (!trim(index, keys_).empty()) return index;
    }
    return kNone;
  }

  FULMEN_NOINLINE void load_keys() {
    const RowList k(job_.inputs.k, block_, keys_);
    const RowList v(job_.inputs.v, block_, keys_);
    scratch_.k.load(k);
    Panels::for_each(kernels_, block_.count, [&](Span panel) {
      scratch_.k_panels.load(k, panel, scratch_.staging);
      scratch_.v_panels.load(v, panel, scratch_.staging);
    });
  }

  FULMEN_NOINLINE void load_rows(const QueryTile& queries, int64_t next) {
    scratch_.q.load(RowList(job_.inputs.q, queries, true));
    scratch_.dout.load(RowList(job_.inputs.dout, queries, true));
    scratch_.wishes.clear();
    if (next == kNone) return;
    const QueryTile coming = queries_of(next);
    scratch_.wishes.add(RowList(job_.inputs.q, coming, true));
    scratch_.wishes.add(RowList(job_.inputs.dout, coming, true));
  }

  void visit(int64_t index, int64_t next) {
    Ledger& ledger = ledger_of(index);
    QueryTile queries = queries_of(index);
    const Tile& tile = queries.tile();
    const RowTerms* terms = job_.terms + first_row_number(problem_, tile);
    for (int32_t row = 0; row < tile.count; ++row) {
      if (terms[row].factor == 0) queries.set_keys(row, {});
    }
    load_rows(queries, next);

    const RowList sums(keys_.covers(ledger.keys) ? job_.dq : job_.dq_sums, queries, false);
    if (needs_windows(problem_)) {
      visit_window(queries, terms, sums);
    } else {
      visit_panels(queries, terms, from_run(kernels_, intersect(ledger.keys, keys_)), sums);
    }

    // The first block to take a turn reads no sums, and the last writes dq in their place.
    const int32_t follower = trim(index, {keys_.end, ledger.keys.end}).begin / job_.tiling.keys;
    wait_for_turn(ledger.turn, static_cast<int32_t>(block_.index));
    if (ledger.keys.begin < keys_.begin) kernels_.add(sums.front(), dq_);
    if (ledger.keys.end > keys_.end) {
      sums.store(kernels_, dq_);
      ledger.turn.store(follower, std::memory_order_release);
    } else {
      RowList(job_.dq, queries, false).store(kernels_, dq_);
    }
  }

  // Both ways of visiting add to dk and dv, and leave the block's part of dq in dq_.
  void visit_panels(const QueryTile& queries, const RowTerms* terms, Span keys,
                    const RowList& sums) {
    const Span every_row{0, queries.count()};
    Panels::for_each(kernels_, block_.count, [&](Span panel) {
      if (intersect(keys_of(panel), keys).empty()) return;
      const Span rows = from_run(kernels_, queries.rows_of_any(keys_of(panel)));
      const Matrix ds = ds_from(panel.begin);
      clear(ds, {0, rows.begin}, dot_words(kernels_, panel.size()));
      clear(ds, {rows.end, every_row.end}, dot_words(kernels_, panel.size()));
      if (rows.empty()) return;
      const Matrix p{scratch_.p.data, panel.size()};
      const Matrix dp =
          is_paired_ ? Matrix{scratch_.dp.data, panel.size()} : ds.from(rows.begin, 0);
      const Sight sight =
          queries.sight(rows.begin, keys_of(panel).begin, queries.keys_of_all(rows));
      const Scores scores{
          p, rows.size(), panel.size(), problem_.scale, sight, scratch_.wishes.lookahead()};
      find_scores(p, dp, rows, panel);
      if (is_paired_) {
        kernels_.pairs->differentiate(scores, terms + rows.begin, dp, ds.from(rows.begin, 0));
      } else {
        kernels_.differentiate(scores, terms + rows.begin, dp);
      }
      gather(p, dp, rows, panel, sight.clear.covers(keys_of(panel)) ? nullptr : &sight);
    });
    const Sight sight = queries.sight(0, keys.begin, queries.keys_of_all(every_row));
    find_dq(every_row, {keys.begin - keys_.begin, keys.end - keys_.begin}, sums,
            sight.clear.covers(keys) ? nullptr : &sight);
  }

  // The block is one window. Its terms are applied to whole rows, between the panels' products.
  FULMEN_NOINLINE void visit_window(const QueryTile& queries, const RowTerms* terms,
                                    const RowList& sums) {
    Window window(job_.extras, queries);
    const Span seen = window.open(keys_);
    const Span all_rows = from_run(kernels_, window.rows_of(seen));
    window.draw();
    const auto for_each_panel = [&](const auto& use) {
      Panels::for_each(kernels_, block_.count, [&](Span panel) {
        const Span rows = from_run(kernels_, window.rows_of(panel));
        if (rows.empty()) return;
        use(scratch_.p.from(rows.begin, panel.begin), ds_from(panel.begin).from(rows.begin, 0),
            rows, panel);
      });
    };

    Span columns{};
    for_each_panel([&](Matrix p, Matrix dp, Span rows, Span panel) {
      find_scores(p, dp, rows, panel);
      columns = join(columns, panel);
    });
    for (int32_t first = all_rows.begin; first < all_rows.end; first += Window::kStrip) {
      const Span rows = intersect({first, first + Window::kStrip}, all_rows);
      const Matrix p = scratch_.p.from(first, 0);
      window.score(p, rows, columns, scratch_.cap_derivative);
      kernels_.differentiate_pairs(window.pairs(p, rows, columns), terms + first,
                                   scratch_.ds.from(first, 0), problem_.scale,
                                   scratch_.cap_derivative);
    }
    for_each_panel([&](Matrix p, Matrix ds, Span rows, Span panel) {
      const Sight sight = window.sight(rows.begin, panel.begin);
      gather(p, ds, rows, panel, &sight);
    });

    if (!all_rows.empty()) {
      const Sight sight = window.sight(all_rows.begin, seen.begin);
      find_dq(all_rows, seen, sums, &sight);
    }
    clear(dq_, {0, all_rows.begin}, problem_.qk_dim);
    clear(dq_, {all_rows.end, queries.count()}, problem_.qk_dim);
  }

  // Keys lie along the lanes: s = q k^T, and dp = dout v^T.
  void find_scores(Matrix s, Matrix dp, Span rows, Span panel) {
    const auto dots = [&](Matrix c, Matrix a, const Panels& b, int32_t dim, int32_t run) {
      find_dots(kernels_,
                {.c = c,
                 .a = a.from(rows.begin, 0),
                 .b = b[panel],
                 .rows = rows.size(),
                 .columns = panel.size(),
                 .depth = dim,
                 .lookahead = scratch_.wishes.lookahead()},
                run);
    };
    dots(s, scratch_.q.values(), scratch_.k_panels, problem_.qk_dim, problem_.qk_dim);
    dots(dp, scratch_.dout.values(), scratch_.v_panels, problem_.v_dim, kRun);
  }

  // dv^T += dout^T p and dk^T += q^T ds. Here and below, `sight` may be null if nothing is hidden.
  void gather(Matrix p, Matrix ds, Span rows, Span panel, const Sight* sight) {
    const auto add = [&](const Panels& c, const Summands& summands, Matrix weights) {
      summands.add_up({.c = c[panel],
                       .weights = weights,
                       .rows = rows,
                       .count = panel.size(),
                       .queries = Product::Queries::kAlongDepth,
                       .sight = sight,
                       .lookahead = scratch_.wishes.lookahead(),
                       .is_paired = is_paired_});
    };
    add(scratch_.dv_panels, scratch_.dout, p);
    add(scratch_.dk_panels, scratch_.q, ds);
  }

  // dq = ds k, in place of q.
  void find_dq(Span rows, Span columns, const RowList& sums, const Sight* sight) {
    // Not sooner, because the block before this one may have been writing them.
    scratch_.wishes.add(sums);
    scratch_.k.add_up({.c = dq_.from(rows.begin, 0),
                       .weights = ds_from(columns.begin).from(rows.begin, 0),
                       .rows = columns,
                       .count = rows.size(),
                       .queries = Product::Queries::kAlongRows,
                       .sight = sight,
                       .lookahead = scratch_.wishes.lookahead(),
                       .is_paired = is_paired_,
                       .accumulate = false});
  }

  FULMEN_NOINLINE void store(const Panels& gradient, const Tensor& tensor) const {
    const RowList rows(tensor, block_, keys_);
    Panels::for_each(kernels_, block_.count, [&](Span panel) {
      gradient.unpack(panel, scratch_.staging);
      rows.store(kernels_, scratch_.staging, panel);
    });
  }

  Matrix ds_from(int32_t key) const { return scratch_.ds.from(0, is_paired_ ? key / 2 : key); }

  Span keys_of(Span panel) const { return {keys_.begin + panel.begin, keys_.begin + panel.end}; }

  const Job& job_;
  const Problem& problem_;
  const Kernels& kernels_;
  Tile block_;
  Span keys_;
  Scratch scratch_;
  // Whether p and ds are rounded to bf16 pairs as they are found.
  bool is_paired_ = kernels_.pairs != nullptr && !needs_windows(problem_);
  Matrix dq_ = scratch_.q.values();
};

}  // namespace

void run_block(const Job& job, const Tile& block, Arena arena) { Task(job, block, arena).run(); }

}  // namespace fulmen::cpu::backward
