// Where the mask forms, the score terms and dropout meet the passes. A problem with none of them
// opens no window.
#pragma once

#include <array>

#include "cpu/booleans.hpp"
#include "cpu/cell_map.hpp"
#include "cpu/tiles.hpp"

namespace fulmen::cpu {

// Whether a problem has any of them.
bool needs_windows(const Problem& problem);

// What one run has of them.
struct Extras {
  const Problem& problem;
  const fulmen_arguments& arguments;
  const Kernels& kernels;
  CellMap map;
  MaskForms forms = problem.forms(arguments);
  ScoreTerms terms = problem.terms(arguments);
  Dropout dropout = problem.dropout_of(arguments);
  Booleans mask{problem.mask, arguments.mask};
  Booleans dropout_mask{problem.dropout_mask, arguments.dropout_mask};

  const Kernels& kernels_for(const Segment& segment) const {
    return cpu::kernels_for(problem, kernels, segment.band.queries);
  }
};

// The pairs of a tile of rows with up to kWindow keys. Its columns count from its first key, and
// lie along the lanes in every pass, so each pass gives a score the same bits.
class Window {
 public:
  // The rows whose scores stay in the first-level cache from one product to the next.
  static constexpr int32_t kStrip = 32;

  Window(const Extras& extras, const QueryTile& queries);

  // Moves to `keys`, which start where a cell does, and finds the pairs that are visible. Returns
  // the columns_of() all the rows.
  Span open(Span keys);
  // Finds the pairs that dropout keeps, if there is any.
  void draw();

  // The shortest run that holds every column that one of `rows` sees, and the converse.
  Span columns_of(Span rows) const;
  Span rows_of(Span columns) const;
  bool sees_all(Span rows, Span columns) const;

  Span keys_of(Span columns) const { return {first_ + columns.begin, first_ + columns.end}; }
  Span whole_vectors(Span columns) const {
    const int32_t lanes = extras_.kernels.lanes;
    return {columns.begin / lanes * lanes, round_up(columns.end, lanes)};
  }

  Sight sight(int32_t first_row, int32_t first_column) const {
    return {.first_key = first_column, .bits = &seen_[first_row]};
  }

  // `s` starts at the first of `rows` and at column 0.
  Pairs pairs(Matrix s, Span rows, Span columns) const;
  // Turns dots into scores, as Kernels::apply_terms does.
  void score(Matrix s, Span rows, Span columns, Matrix derivative = {}) const;

  // Calls visit(rows, columns_of(rows)) for each strip that sees something.
  template <class Visit>
  void for_each_strip(const Visit& visit) const {
    for (int32_t first = 0; first < queries_.count(); first += kStrip) {
      const Span rows{first, lesser(first + kStrip, queries_.count())};
      const Span columns = columns_of(rows);
      if (!columns.empty()) visit(rows, columns);
    }
  }

 private:
  void apply_forms(int32_t cell);
  void draw_pattern(int32_t cell);

  const Extras& extras_;
  const QueryTile& queries_;
  int32_t first_ = 0;
  Span columns_{};
  Terms terms_{};
  std::array<RowPlace, kMaxTile> places_;
  std::array<KeyBits, kMaxTile> seen_;
  std::array<KeyBits, kMaxTile> kept_;
};

// A window's rows of k or v, transposed so that its columns lie along the lanes.
class KeyColumns {
 public:
  KeyColumns(const Kernels& kernels, Arena& arena, int32_t keys, int32_t dim)
      : kernels_(kernels), dim_(dim), matrix_(arena.matrix(dim, keys)) {}

  // `rows` holds `columns`, which start at a whole vector. They pass through `staging`.
  void load(const RowList& rows, Span columns, Matrix staging) const;
  // c = a times the columns, which are whole vectors, as in find_dots().
  void multiply(Matrix c, Matrix a, int32_t rows, Span columns, int32_t run,
                Lookahead* lookahead = nullptr) const;

 private:
  const Kernels& kernels_;
  int32_t dim_;
  Matrix matrix_;
};

}  // namespace fulmen::cpu
