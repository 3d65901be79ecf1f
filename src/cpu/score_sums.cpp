#include "cpu/score_sums.hpp"

#include <algorithm>
#include <utility>

#include "problem/layout.hpp"

namespace fulmen::cpu {
namespace {

using Kind = ScoreSums::Kind;
using Shape = ScoreSums::Shape;

enum ResultAxis { kSequences, kHeads, kQueries, kKeys };

constexpr int32_t kRows = 128;

bool is_summed(const Shape& shape, ResultAxis axis) {
  return shape.layout.shape[axis] == 1 || (axis == kKeys && shape.kind == Kind::kTableGradient);
}

// One tile of the result.
struct Place {
  Place(const Shape& shape, int64_t tile) {
    const std::array sides{1, 1, shape.rows, shape.columns};
    for (const ResultAxis axis : {kKeys, kQueries, kHeads, kSequences}) {
      const int64_t extent = shape.layout.shape[axis];
      const int64_t count = ceil_div<int64_t>(extent, sides[axis]);
      const int64_t first = tile % count * sides[axis];
      spans[axis] = {static_cast<int32_t>(first),
                     static_cast<int32_t>(std::min(first + sides[axis], extent))};
      tile /= count;
    }
  }

  std::array<Span, 4> spans{};
};

struct Scratch {
  Scratch(const Problem& problem, const Kernels& kernels, Arena& arena)
      : rows(clamp(problem.most_queries, 1, kRows)),
        keys(clamp(problem.most_keys, 1, kWindow)),
        k(kernels, arena, keys, problem.qk_dim),
        v(kernels, arena, problem.is_backward() ? keys : 0, problem.v_dim),
        q(arena.matrix(rows, qk_columns(problem))),
        dout(arena.matrix(problem.is_backward() ? rows : 0, problem.v_dim)),
        staging(arena.matrix(keys, std::max(qk_columns(problem), problem.v_dim))),
        s(arena.matrix(Window::kStrip, keys)),
        dp(arena.matrix(Window::kStrip, keys)) {}

  int32_t rows;
  int32_t keys;
  KeyColumns k;
  KeyColumns v;
  Matrix q;
  Matrix dout;
  Matrix staging;
  Matrix s;
  Matrix dp;
};

void add_to(float* sums, const float* terms, Span columns) {
  for (int32_t column = columns.begin; column < columns.end; ++column)
    sums[column] += terms[column];
}

float sum_of(const float* terms, Span columns) {
  std::array<float, 8> sums{};
  int32_t column = columns.begin;
  for (; column + 8 <= columns.end; column += 8) add_to(sums.data(), terms + column, {0, 8});
  add_to(sums.data(), terms + column, {0, columns.end - column});
  return ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
}

// The positions along an axis, of the `count` that exist, that belong to a tile.
Span sources(const Shape& shape, const Place& place, ResultAxis axis, int32_t count) {
  return is_summed(shape, axis) ? Span{0, count} : intersect(place.spans[axis], {0, count});
}

// Adds to `sums` what one sequence gives to one split of a tile of the result.
class Task {
 public:
  Task(const Extras& extras, const Shape& shape, const RowTerms* terms, Arena arena,
       const Place& place, Matrix sums, const Segment& segment)
      : extras_(extras),
        problem_(extras.problem),
        kernels_(extras.kernels_for(segment)),
        segment_(segment),
        shape_(shape),
        terms_(terms),
        scratch_(problem_, kernels_, arena),
        place_(place),
        sums_(sums),
        inputs_(extras.problem, extras.arguments) {}

  // The splits take turns, which `turn` counts.
  void run(int32_t split, int64_t& turn) const {
    const Multiplier multiplier(kernels_);
    const Span heads = sources(shape_, place_, kHeads, problem_.heads);
    const Span queries = sources(shape_, place_, kQueries, segment_.band.queries);
    for (int32_t head = heads.begin; head < heads.end; ++head) {
      for (int32_t first = queries.begin; first < queries.end; first += kRows) {
        if (turn++ % shape_.splits != split) continue;
        visit({segment_, {head, head + 1}, intersect({first, first + kRows}, queries)});
      }
    }
  }

 private:
  void visit(const Patch& patch) const {
    QueryTile queries(problem_, extras_.arguments, patch.segment, patch.heads.begin, patch.queries);
    std::array<RowTerms, kRows> terms;
    const RowTerms* first = terms_ + first_row_number(problem_, queries.tile());
    for (int32_t row = 0; row < queries.count(); ++row) {
      terms[row] = first[int64_t{row} * problem_.group()];
      if (terms[row].factor == 0) queries.set_keys(row, {});
    }
    const Span mine = sources(shape_, place_, kKeys, patch.segment.band.keys);
    Span left = extras_.map.trim(patch, intersect(mine, queries.keys_of_any({0, queries.count()})));
    if (left.empty()) return;
    RowList(inputs_.q, queries, true).load_for_dots(kernels_, scratch_.q);
    if (problem_.is_backward()) {
      RowList(inputs_.dout, queries, true).load_for_dots(kernels_, scratch_.dout);
    }

    Window window(extras_, queries);
    while (!left.empty()) {
      const int32_t begin = left.begin / kWindow * kWindow;
      const Span columns = window.open({begin, std::min(begin + kWindow, left.end)});
      if (!columns.empty()) add_window(window, queries, terms.data(), columns);
      left = extras_.map.trim(patch, {begin + kWindow, left.end});
    }
  }

  void add_window(Window& window, const QueryTile& queries, const RowTerms* terms,
                  Span seen) const {
    const Span loaded{window.whole_vectors(seen).begin, seen.end};
    const Span keys = window.keys_of(loaded);
    scratch_.k.load(RowList(inputs_.k, queries.tile(), keys), loaded, scratch_.staging);
    if (problem_.is_backward()) {
      scratch_.v.load(RowList(inputs_.v, queries.tile(), keys), loaded, scratch_.staging);
      window.draw();
    }

    // A window's terms are summed among themselves first, which keeps the rounding small.
    std::array<float, kRows + kWindow> line{};
    const bool is_table = shape_.kind == Kind::kTableGradient;
    window.for_each_strip([&](Span rows, Span columns) {
      const Matrix terms_of_strip = compute(window, terms, rows, columns);
      for (int32_t row = rows.begin; row < rows.end; ++row) {
        const float* x = terms_of_strip.row(row - rows.begin);
        if (is_summed(shape_, kQueries)) {
          add_to(line.data() + (is_table ? kRows - 1 - row : 0), x, columns);
        } else if (is_summed(shape_, kKeys)) {
          *sums_.row(row) += sum_of(x, columns);
        } else {
          add_to(sums_.row(row), x, columns);
        }
      }
    });
    if (is_table) {
      const Head head = queries.tile().segment.head(queries.head(0));
      add_diagonals(line, extras_.terms.relative_center + extras_.terms.diagonal(head) +
                              queries.query(0) + (kRows - 1) - window.keys_of({}).begin);
    } else if (is_summed(shape_, kQueries) && is_summed(shape_, kKeys)) {
      *sums_.data += sum_of(line.data(), seen);
    } else if (is_summed(shape_, kQueries)) {
      add_to(sums_.data, line.data(), seen);
    }
  }

  // The weights of a strip, or the gradients of its scores.
  Matrix compute(const Window& window, const RowTerms* terms, Span rows, Span columns) const {
    const Pairs pairs = window.pairs(scratch_.s, rows, columns);
    scratch_.k.multiply(scratch_.s, scratch_.q.from(rows.begin, 0), rows.size(), pairs.columns,
                        problem_.qk_dim);
    window.score(scratch_.s, rows, columns);
    if (!problem_.is_backward()) {
      kernels_.weigh(pairs, terms + rows.begin);
      return scratch_.s;
    }
    scratch_.v.multiply(scratch_.dp, scratch_.dout.from(rows.begin, 0), rows.size(), pairs.columns,
                        kRun);
    kernels_.differentiate_pairs(pairs, terms + rows.begin, scratch_.dp, 1, {});
    return scratch_.dp;
  }

  // line[n] belongs to entry `first - n` of the table, clamped into it.
  void add_diagonals(const std::array<float, kRows + kWindow>& line, int64_t first) const {
    const auto place_of = [&](int64_t entry) {
      return static_cast<int32_t>(clamp<int64_t>(first - entry, 0, std::ssize(line)));
    };
    const int32_t last = shape_.columns - 1;
    const int32_t begin = place_of(last - 1);
    const int32_t end = std::max(begin, place_of(0));
    sums_.data[last] += sum_of(line.data(), {0, begin});
    for (int32_t n = begin; n < end; ++n) sums_.data[first - n] += line[n];
    sums_.data[0] += sum_of(line.data(), {end, kRows + kWindow});
  }

  const Extras& extras_;
  const Problem& problem_;
  const Kernels& kernels_;
  const Segment& segment_;
  const Shape& shape_;
  const RowTerms* terms_;
  Scratch scratch_;
  const Place& place_;
  Matrix sums_;
  Inputs inputs_;
};

void write_tile(const Kernels& kernels, const Shape& shape, const Place& place, Matrix sums,
                void* result) {
  const fulmen_layout& layout = shape.layout;
  const int64_t bytes = element_bytes(layout.dtype);
  int64_t first = 0;
  for (int axis = 0; axis < 4; ++axis) first += place.spans[axis].begin * layout.strides[axis];
  const int32_t rows = place.spans[kQueries].size();
  const int32_t columns = place.spans[kKeys].size();
  std::array<std::byte*, kRows> starts;
  for (int32_t row = 0; row < rows; ++row) {
    starts[row] =
        static_cast<std::byte*>(result) + (first + row * layout.strides[kQueries]) * bytes;
    if (shape.scale == 1) continue;
    for (int32_t column = 0; column < columns; ++column) sums.row(row)[column] *= shape.scale;
  }
  kernels.store(sums, nullptr, {starts.data(), rows, layout.dtype, columns, layout.strides[kKeys]});
}

// A split takes several tiles of rows, so the splits' sums are far smaller than the scores.
int32_t choose_splits(const Problem& problem, const Shape& shape) {
  constexpr int64_t kEnough = 32;
  constexpr double kLeastEach = 8;
  if (problem.batch_invariant != 0) return 1;
  const double tiles_of_rows =
      (is_summed(shape, kSequences) ? static_cast<double>(problem.sequences) : 1) *
      (is_summed(shape, kHeads) ? problem.heads : 1) *
      (is_summed(shape, kQueries) ? ceil_div(problem.most_queries, kRows) : 1);
  const auto wanted = static_cast<double>(ceil_div(kEnough, shape.tiles));
  return static_cast<int32_t>(clamp<double>(tiles_of_rows / kLeastEach, 1, wanted));
}

Matrix sums_in(Arena& arena, const Shape& shape) {
  const auto pitch = round_up<int64_t>(shape.columns, kLineFloats);
  return {arena.floats(shape.rows * pitch), pitch};
}

}  // namespace

ScoreSums::ScoreSums(const Problem& problem, const Kernels& kernels, Kind kind,
                     const fulmen_layout& result, float scale, WorkspaceLayout& workspace) {
  if (!is_present(result) || is_empty(result)) return;
  fulmen_layout layout = result;
  const bool is_table = kind == Kind::kTableGradient;
  if (is_table) {
    layout.shape[kKeys] = std::exchange(layout.shape[kQueries], 1);
    layout.strides[kKeys] = std::exchange(layout.strides[kQueries], 0);
  }
  const auto& extents = layout.shape;
  const int64_t rows = std::min<int64_t>(extents[kQueries], kRows);
  const int64_t columns = is_table ? extents[kKeys] : std::min<int64_t>(extents[kKeys], kWindow);
  shape_ = {.kind = kind,
            .layout = layout,
            .scale = scale,
            .rows = static_cast<int32_t>(rows),
            .columns = static_cast<int32_t>(columns),
            .tiles = extents[kSequences] * extents[kHeads] * ceil_div(extents[kQueries], rows) *
                     ceil_div(extents[kKeys], columns),
            .splits = 1};
  shape_.splits = choose_splits(problem, shape_);
  crew_ = choose_crew(problem, shape_.tiles * shape_.splits);

  Arena arena;
  sums_in(arena, shape_);
  if (shape_.splits > 1) partial_bytes_ = std::exchange(arena, Arena()).bytes();
  const Scratch measured(problem, kernels, arena);
  scratch_bytes_ = arena.bytes();
  scratch_ = workspace.reserve({crew_.workers, scratch_bytes_});
  partials_ = workspace.reserve({shape_.tiles, shape_.splits, partial_bytes_});
}

void ScoreSums::run(const Extras& extras, const RowTerms* terms, void* result) const {
  if (shape_.tiles == 0) return;
  const fulmen_arguments& arguments = extras.arguments;
  const auto partial = [&](int64_t task) {
    Arena arena(workspace_at<float>(arguments, partials_ + task * partial_bytes_));
    return sums_in(arena, shape_);
  };
  const int32_t splits = shape_.splits;
  for_each_task(crew_, arguments, shape_.tiles * splits, [&](int32_t worker, int64_t task) {
    Arena arena(workspace_at<float>(arguments, scratch_ + worker * scratch_bytes_));
    const Matrix sums = splits > 1 ? partial(task) : sums_in(arena, shape_);
    const Place place(shape_, task / splits);
    std::fill_n(sums.data, shape_.rows * sums.pitch, 0.0F);
    const Span sequences = sources(shape_, place, kSequences, extras.problem.sequences);
    int64_t turn = 0;
    for (int32_t sequence = sequences.begin; sequence < sequences.end; ++sequence) {
      const Segment segment = segment_of(extras.problem, arguments, sequence);
      Task(extras, shape_, terms, arena, place, sums, segment)
          .run(static_cast<int32_t>(task % splits), turn);
    }
    if (splits == 1) write_tile(extras.kernels, shape_, place, sums, result);
  });
  if (splits == 1) return;
  for_each_task(crew_, arguments, shape_.tiles, [&](int32_t /*worker*/, int64_t tile) {
    const Matrix sums = partial(tile * splits);
    for (int32_t split = 1; split < splits; ++split) {
      const Matrix part = partial(tile * splits + split);
      for (int32_t row = 0; row < shape_.rows; ++row) {
        add_to(sums.row(row), part.row(row), {0, shape_.columns});
      }
    }
    write_tile(extras.kernels, shape_, Place(shape_, tile), sums, result);
  });
}

}  // namespace fulmen::cpu
