// A task of the forward pass holds one tile of rows and streams the keys that they see past it.
#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <utility>

#include "cpu/forward.hpp"
#include "cpu/summands.hpp"

namespace fulmen::cpu::forward {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Scratch {
  Scratch(const Problem& problem, const Kernels& kernels, Tiling tiling, Arena& arena)
      : panel(widest_panel(kernels)),
        few(std::min(few_rows(kernels), tiling.rows) * tiling.gang),
        rows(std::max(few, tiling.rows)),
        windows(needs_windows(problem)),
        q_panels(kernels, arena, windows ? 0 : tiling.rows, problem.qk_dim),
        o_panels(kernels, arena, windows ? 0 : tiling.rows, problem.v_dim),
        q(arena.matrix(windows ? rows : few, qk_columns(problem))),
        o(arena.matrix(windows ? rows : std::max(panel, few), problem.v_dim)),
        k(arena.matrix(std::max(tiling.keys, panel), qk_columns(problem))),
        k_columns(kernels, arena, tiling.keys,
                  windows || !reads_in_place(problem) ? problem.qk_dim : 0),
        v(kernels, arena, windows ? Summands::Side::kRight : Summands::Side::kLeft, tiling.keys,
          problem.v_dim, problem.v_dim, std::max(panel, Window::kStrip)),
        s(arena.matrix(std::max({panel, few, Window::kStrip}), tiling.keys)),
        softmax{arena.floats(rows), arena.floats(rows), arena.floats(rows)},
        wishes(arena, 2 * tiling.keys + rows),
        partials(
            arena.floats(tiling.shares || tiling.splits == 1
                             ? 0
                             : int64_t{rows} * tiling.splits * (kPartialOut + problem.v_dim))) {}

  int32_t panel;
  int32_t few;
  int32_t rows;
  bool windows;
  Panels q_panels;
  Panels o_panels;
  Matrix q;
  Matrix o;
  Matrix k;
  KeyColumns k_columns;
  Summands v;
  Matrix s;
  Softmax softmax;
  Wishes wishes;
  float* partials;  // For a task that takes all the splits of its tile.
};

class Task {
 public:
  Task(const Job& job, const Tile& tile, Arena arena)
      : job_(job),
        problem_(job.extras.problem),
        kernels_(job.extras.kernels_for(tile.segment)),
        queries_(problem_, job.extras.arguments, tile),
        splits_(count_splits(problem_, job.tiling, tile.segment)),
        scratch_(problem_, kernels_, job.tiling, arena) {}

  void attend_all() {
    for (int32_t split = 0; split < splits_; ++split) attend(split);
    if (splits_ > 1) merge();
  }

  void attend(int32_t split) {
    const Multiplier multiplier(kernels_);
    const int32_t lanes = round_up(queries_.count(), kernels_.lanes);
    std::fill_n(scratch_.softmax.max, lanes, -kInfinity);
    std::fill_n(scratch_.softmax.sum, lanes, 0.0F);
    if (split == 0 && is_present(problem_.sinks) && !queries_.tile().segment.is_gap()) add_sinks();
    const bool few = has_few_rows(job_.extras, queries_.tile());
    if (scratch_.windows || (few && !reads_in_place(problem_))) {
      attend_windows(split, few && reads_in_place(problem_));
    } else if (few) {
      attend_few_rows(split);
    } else {
      attend_panels(split);
    }
  }

  // Joins the splits of each row, in order.
  FULMEN_NOINLINE void merge() {
    const RowList out(job_.out, queries_, false);
    for (int32_t row = 0; row < queries_.count(); ++row) {
      float max = -kInfinity;
      for (int32_t split = 0; split < splits_; ++split) {
        max = std::max(max, partial(row, split)[kPartialMax]);
      }
      const float shift = max == -kInfinity ? 0 : max;
      float sum = 0;
      float* o = scratch_.o.data;
      clear(scratch_.o, {0, 1}, round_up(problem_.v_dim, kernels_.lanes));
      for (int32_t split = 0; split < splits_; ++split) {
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
  // A sink is the first score that its row absorbs.
  void add_sinks() const {
    for (int32_t row = 0; row < queries_.count(); ++row) {
      const float sink = job_.extras.terms.sink(queries_.head(row));
      if (sink == -kInfinity) continue;
      scratch_.softmax.max[row] = sink;
      scratch_.softmax.sum[row] = std::isfinite(sink) ? 1 : std::numeric_limits<float>::quiet_NaN();
    }
  }

  // Queries lie along the lanes: s^T = k q^T and o^T += v^T p^T, so k and v are only copied.
  FULMEN_NOINLINE void attend_panels(int32_t split) {
    struct Panel {
      Span rows;
      Span any;
      Span all;
    };
    std::array<Panel, kMaxTile / 4> panels;
    int32_t count = 0;
    const RowList q(job_.inputs.q, queries_, true);
    Panels::for_each(kernels_, queries_.count(), [&](Span rows) {
      panels[count++] = {rows, queries_.keys_of_any(rows), queries_.keys_of_all(rows)};
      scratch_.q_panels.load(q, rows, scratch_.k);
    });

    const RowList out(job_.out, queries_, false);
    const Span mine = keys_of_split(split);
    Wishes& wishes = scratch_.wishes;
    for (int32_t first = mine.begin; first < mine.end; first += job_.tiling.keys) {
      const Span tile = tile_at(first, mine);
      rows_of(job_.inputs.k, tile).load_for_dots(kernels_, scratch_.k);
      scratch_.v.load(rows_of(job_.inputs.v, tile));
      wishes.clear();
      wishes.add(rows_of(job_.inputs.k, tile_at(tile.end, mine)));
      wishes.add(rows_of(job_.inputs.v, tile_at(tile.end, mine)));
      if (tile.end == mine.end) wishes.add(out);
      for (int32_t i = 0; i < count; ++i) {
        const auto [rows, any, all] = panels[i];
        const Span keys = from_run(kernels_, intersect(tile, any), first);
        if (keys.empty()) continue;
        const Matrix s{scratch_.s.data, rows.size()};
        const Sight sight = queries_.sight(rows.begin, keys.begin, all);
        const Softmax softmax = softmax_from(rows.begin);
        find_dots(kernels_, {.c = s,
                             .a = scratch_.k.from(keys.begin - first, 0),
                             .b = scratch_.q_panels[rows],
                             .rows = keys.size(),
                             .columns = rows.size(),
                             .depth = problem_.qk_dim,
                             .lookahead = wishes.lookahead()});
        kernels_.absorb_columns(
            {s, rows.size(), keys.size(), problem_.scale, sight, wishes.lookahead()}, softmax);
        scratch_.v.add_up({.c = scratch_.o_panels[rows],
                           .weights = s,
                           .rows = {keys.begin - first, keys.end - first},
                           .count = rows.size(),
                           .queries = Product::Queries::kAlongColumns,
                           .sight = all.covers(keys) ? nullptr : &sight,
                           .lookahead = wishes.lookahead(),
                           .is_paired = true,
                           .accumulate = first > std::max(mine.begin, any.begin),
                           .shrink = softmax.shrink});
      }
    }

    for (int32_t i = 0; i < count; ++i) {
      if (intersect(panels[i].any, mine).empty()) {
        clear(scratch_.o, {0, panels[i].rows.size()}, round_up(problem_.v_dim, kernels_.lanes));
      } else {
        scratch_.o_panels.unpack(panels[i].rows, scratch_.o);
      }
      deliver(out, intersect(panels[i].rows, {0, queries_.count()}), split);
    }
  }

  // Keys lie along the lanes: s = q k^T and o += p v. The scores have the same bits either way.
  FULMEN_NOINLINE void attend_few_rows(int32_t split) {
    const Span rows{0, queries_.count()};
    const Span all = queries_.keys_of_all(rows);
    const Tile& tile = queries_.tile();
    RowList(job_.inputs.q, queries_, true).load(kernels_, scratch_.q);
    clear(scratch_.o, rows, round_up(problem_.v_dim, kernels_.lanes));

    const Span mine = keys_of_split(split);
    for (int32_t first = mine.begin; first < mine.end; first += kWindow) {
      const Span keys = window_at(first, mine);
      const Matrix s{scratch_.s.data, round_up(keys.size(), kernels_.lanes)};
      const RowList v = rows_of(job_.inputs.v, keys);
      kernels_.dot_keys(scratch_.q, rows_of(job_.inputs.k, keys).stream(tile), v.stream(tile), s);
      kernels_.absorb_rows(
          {s, rows.size(), keys.size(), problem_.scale, queries_.sight(0, first, all)},
          scratch_.softmax);
      shrink_outputs(rows);
      if (all.covers(keys)) {
        const RowList next = rows_of(job_.inputs.k, window_at(keys.end, mine));
        kernels_.add_values(s, v.stream(tile), next.stream(tile), scratch_.o);
        continue;
      }
      add_masked_values(s, keys, [&](int32_t row) { return queries_.sight(row, first, all); });
    }
    deliver(RowList(job_.out, queries_, false), rows, split);
  }

  // o += p v for a few rows that do not see all the keys, so v is copied, one head at a time.
  template <class SightFrom>
  void add_masked_values(Matrix p, Span keys, const SightFrom& sight_from) {
    Tile tile = queries_.tile();
    for (int32_t row = 0; row < queries_.count(); row += tile.count, ++tile.kv_head) {
      const Sight sight = sight_from(row);
      scratch_.v.load(RowList(job_.inputs.v, tile, keys));
      scratch_.v.add_up({.c = scratch_.o.from(row, 0),
                         .weights = p.from(row, 0),
                         .rows = {0, keys.size()},
                         .count = tile.count,
                         .queries = Product::Queries::kAlongRows,
                         .sight = &sight});
    }
  }

  // Keys lie along the lanes here too, as they do in a mask or a bias.
  FULMEN_NOINLINE void attend_windows(int32_t split, bool in_place) {
    const Span rows{0, queries_.count()};
    RowList(job_.inputs.q, queries_, true).load_for_dots(kernels_, scratch_.q);
    clear(scratch_.o, rows, round_up(problem_.v_dim, kernels_.lanes));

    const CellMap& map = job_.extras.map;
    const Patch patch = patch_of(problem_, queries_.tile());
    Window window(job_.extras, queries_);
    Span left = map.trim(patch, keys_of_split(split, kCell));
    while (!left.empty()) {
      const Span keys = tile_at(left.begin, left);
      left = map.trim(patch, {keys.end, left.end});
      const Span seen = window.open(keys);
      if (seen.empty()) continue;
      window.draw();
      const Span columns{window.whole_vectors(seen).begin, seen.end};
      if (in_place) {
        attend_in_place(window, columns, tile_at(left.begin, left));
      } else {
        attend_strips(window, columns, tile_at(left.begin, left));
      }
    }
    deliver(RowList(job_.out, queries_, false), rows, split);
  }

  FULMEN_NOINLINE void attend_in_place(const Window& window, Span columns, Span next) {
    const Span rows{0, queries_.count()};
    const Matrix s = scratch_.s.from(0, columns.begin);
    const RowList k = rows_of(job_.inputs.k, window.keys_of(columns));
    const RowList v = rows_of(job_.inputs.v, window.keys_of(columns));
    const Tile& tile = queries_.tile();
    kernels_.dot_keys(scratch_.q, k.stream(tile), v.stream(tile), s);
    absorb(window, rows, columns);
    if (window.sees_all(rows, columns)) {
      kernels_.add_values(s, v.stream(tile), rows_of(job_.inputs.k, next).stream(tile), scratch_.o);
    } else {
      add_masked_values(s, window.keys_of(columns),
                        [&](int32_t row) { return window.sight(row, columns.begin); });
    }
  }

  FULMEN_NOINLINE void attend_strips(const Window& window, Span loaded, Span next) {
    const Span keys = window.keys_of(loaded);
    scratch_.k_columns.load(rows_of(job_.inputs.k, keys), loaded, scratch_.k);
    scratch_.v.load(rows_of(job_.inputs.v, keys), loaded.begin);
    Wishes& wishes = scratch_.wishes;
    wishes.clear();
    wishes.add(rows_of(job_.inputs.k, next));
    wishes.add(rows_of(job_.inputs.v, next));
    window.for_each_strip([&](Span rows, Span columns) {
      scratch_.k_columns.multiply(scratch_.s, scratch_.q.from(rows.begin, 0), rows.size(),
                                  window.whole_vectors(columns), problem_.qk_dim,
                                  wishes.lookahead());
      absorb(window, rows, columns);
      const Sight sight = window.sight(rows.begin, columns.begin);
      scratch_.v.add_up({.c = scratch_.o.from(rows.begin, 0),
                         .weights = scratch_.s.from(0, columns.begin),
                         .rows = columns,
                         .count = rows.size(),
                         .queries = Product::Queries::kAlongRows,
                         .sight = &sight,
                         .lookahead = wishes.lookahead()});
    });
  }

  // Turns the dots in scratch_.s into what multiplies v.
  void absorb(const Window& window, Span rows, Span columns) const {
    const Pairs pairs = window.pairs(scratch_.s, rows, columns);
    window.score(scratch_.s, rows, columns);
    kernels_.absorb_rows({.dots = scratch_.s.from(0, pairs.columns.begin),
                          .queries = rows.size(),
                          .keys = pairs.columns.size(),
                          .scale = 1,
                          .sight = {.clear = {0, kWindow}}},
                         softmax_from(rows.begin));
    shrink_outputs(rows);
    if (problem_.has_dropout()) kernels_.drop(pairs);
  }

  void shrink_outputs(Span rows) const {
    const int32_t columns = round_up(problem_.v_dim, kernels_.lanes);
    for (int32_t row = rows.begin; row < rows.end; ++row) {
      const float shrink = scratch_.softmax.shrink[row];
      if (shrink == 1) continue;
      for (int32_t d = 0; d < columns; ++d) scratch_.o.row(row)[d] *= shrink;
    }
  }

  // Whole tiles of the keys that some row sees, so the lanes past a short tile are always hidden.
  Span keys_of_split(int32_t split, int32_t alignment = 1) const {
    Span hull = queries_.keys_of_any({0, queries_.count()});
    if (scratch_.windows) hull = job_.extras.map.trim(patch_of(problem_, queries_.tile()), hull);
    hull.begin -= hull.begin % alignment;
    const int64_t tiles = ceil_div(hull.size(), job_.tiling.keys);
    const auto start = [&](int32_t i) {
      return hull.begin + static_cast<int32_t>(tiles * i / splits_) * job_.tiling.keys;
    };
    return intersect({start(split), start(split + 1)}, hull);
  }

  Span tile_at(int32_t first, Span keys) const {
    return intersect({first, first + job_.tiling.keys}, keys);
  }

  // Streams are prefetched by windows, so they are no longer, whatever the tiles are.
  static Span window_at(int32_t first, Span keys) {
    return intersect({first, first + kWindow}, keys);
  }

  RowList rows_of(const Tensor& tensor, Span keys) const { return {tensor, queries_.tile(), keys}; }

  Softmax softmax_from(int32_t row) const {
    const Softmax& all = scratch_.softmax;
    return {all.max + row, all.sum + row, all.shrink + row};
  }

  int64_t number_of(int32_t row) const {
    Tile tile = queries_.tile();
    tile.kv_head += row / tile.count;
    return first_row_number(problem_, tile) + row % tile.count;
  }

  float* partial(int32_t row, int32_t split) const {
    const bool shares = job_.tiling.shares;
    const int64_t number = shares ? number_of(row) : row;
    return (shares ? job_.partials : scratch_.partials) +
           (number * job_.tiling.splits + split) * (kPartialOut + problem_.v_dim);
  }

  // scratch_.o holds the undivided output of these rows.
  void deliver(const RowList& out, Span rows, int32_t split) const {
    if (splits_ == 1) {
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
    const fulmen_arguments& a = job_.extras.arguments;
    float* divisors = scratch_.softmax.shrink;
    for (int32_t row = rows.begin; row < rows.end; ++row) {
      const float sum = scratch_.softmax.sum[row];
      // The running maximum may have passed over a NaN, but the sum has not.
      const float max = std::isnan(sum) ? sum : scratch_.softmax.max[row];
      divisors[row] = sum == 0 ? 1 : sum;
      if (is_present(problem_.lse)) {
        a.lse[queries_.statistic(problem_.lse, row)] = max + std::log(divisors[row]);
      }
      // A scale in the divisor would round otherwise than the fp32 result times that scale.
      if (const float scale = problem_.out_scale; scale != 1) {
        const float divisor = std::exchange(divisors[row], 1.0F);
        for (float& x : std::span(scratch_.o.row(row - rows.begin), problem_.v_dim)) {
          x = x / divisor * scale;
        }
      }
      if (is_present(problem_.row_max)) a.row_max[queries_.statistic(problem_.row_max, row)] = max;
      if (is_present(problem_.row_sum)) a.row_sum[queries_.statistic(problem_.row_sum, row)] = sum;
      if (job_.terms != nullptr) {
        job_.terms[number_of(row)] = sum == 0 ? RowTerms{} : RowTerms{max, 1 / sum, 0};
      }
    }
    // q's gaps are not those of an output with offsets of its own.
    if (job_.out.moved.offsets != nullptr && queries_.tile().segment.is_gap()) return;
    out.store(kernels_, scratch_.o, rows, divisors + rows.begin);
  }

  const Job& job_;
  const Problem& problem_;
  const Kernels& kernels_;
  QueryTile queries_;
  int32_t splits_;
  Scratch scratch_;
};

}  // namespace

int64_t scratch_bytes(const Problem& problem, const Kernels& kernels, Tiling tiling) {
  Arena arena;
  const Scratch measured(problem, kernels_for(problem, kernels, problem.queries), tiling, arena);
  return arena.bytes();
}

int32_t count_splits(const Problem& problem, Tiling tiling, const Segment& segment) {
  // A sequence with more queries has enough tiles of its own.
  constexpr int32_t kFewQueries = 16;
  if (problem.batch_invariant != 0 && segment.band.queries > kFewQueries) return 1;
  return clamp(segment.band.keys / kKeysPerSplit, 1, tiling.splits);
}

void attend(const Job& job, const Tile& tile, int32_t split, Arena arena) {
  Task task(job, tile, arena);
  job.tiling.shares ? task.attend(split) : task.attend_all();
}

void merge(const Job& job, const Tile& tile, Arena arena) { Task(job, tile, arena).merge(); }

}  // namespace fulmen::cpu::forward
