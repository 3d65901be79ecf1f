#include "cpu/window.hpp"

#include <algorithm>
#include <bitset>

namespace fulmen::cpu {
namespace {

using Square = std::array<uint64_t, kCell>;

// Bit j of word i becomes bit i of word j, by exchanging ever smaller blocks.
void transpose(Square& bits) {
  uint64_t low = 0xffffffff;
  for (int side = kCell / 2; side > 0; side /= 2, low ^= low << side) {
    for (int first = 0; first < kCell; first += 2 * side) {
      for (int i = first; i < first + side; ++i) {
        const uint64_t difference = (bits[i] >> side ^ bits[i + side]) & low;
        bits[i] ^= difference << side;
        bits[i + side] ^= difference;
      }
    }
  }
}

// The keys of one cell that hidden_queries shows to each query. It keeps the last cell asked for.
class ShownKeys {
 public:
  ShownKeys(const MaskForms& forms, int32_t first_key) : forms_(forms), first_key_(first_key) {}

  uint64_t of(const Head& head, int32_t query) {
    const int32_t first_query = query / kCell * kCell;
    const int32_t shared_head = head.index / forms_.hidden_queries.group;
    if (first_query != first_query_ || shared_head != shared_head_) {
      first_query_ = first_query;
      shared_head_ = shared_head;
      bits_ = {};
      for (int32_t key = first_key_; key < lesser(first_key_ + kCell, head.keys.length); ++key) {
        bits_[key - first_key_] = forms_.queries_shown(head, key, first_query) |
                                  uint64_t{forms_.queries_shown(head, key, first_query + 32)} << 32;
      }
      transpose(bits_);
    }
    return bits_[query - first_query];
  }

 private:
  const MaskForms& forms_;
  int32_t first_key_;
  int32_t first_query_ = -1;
  int32_t shared_head_ = -1;
  Square bits_;
};

KeyBits key_bits_of(Span span, int32_t first) {
  return {{cell_bits_of(span, first), cell_bits_of(span, first + kCell)}};
}

bool has_places(const Problem& p) {
  return is_present(p.alibi_slopes) || is_present(p.bias) || is_present(p.bias2) ||
         is_present(p.relative_bias);
}

}  // namespace

bool needs_windows(const Problem& problem) {
  return problem.is_mapped() || problem.softcap != 0 || has_places(problem) ||
         problem.has_dropout();
}

Window::Window(const Extras& extras, const QueryTile& queries)
    : extras_(extras), queries_(queries) {
  const Problem& problem = extras.problem;
  const ScoreTerms& terms = extras.terms;
  terms_ = {.shared = &terms,
            .scale = problem.scale,
            .square_root = problem.alibi == FULMEN_ALIBI_SQRT,
            .dtypes = {problem.bias.dtype, problem.bias2.dtype, problem.relative_bias.dtype}};
  const Segment& segment = queries.tile().segment;
  if (!has_places(problem) || segment.band.keys == 0 || segment.is_gap()) return;
  for (int32_t row = 0; row < queries.count(); ++row) {
    const Head head = segment.head(queries.head(row));
    RowPlace& place = places_[row];
    place.position = queries.query(row) + terms.diagonal(head);
    place.slope = terms.slopes != nullptr ? terms.slope(head) : 0;
    for (int n = 0; n < kBiases; ++n) {
      const Bias& bias = terms.biases[n];
      place.offsets[n] = bias.offset_of(head) + queries.query(row) * bias.query_stride;
    }
  }
}

Span Window::open(Span keys) {
  first_ = keys.begin;
  for (int32_t row = 0; row < queries_.count(); ++row) {
    seen_[row] = key_bits_of(intersect(queries_.keys_of(row), keys), first_);
  }
  if (extras_.problem.is_mapped()) {
    for (int32_t cell = 0; cell * kCell < keys.size(); ++cell) apply_forms(cell);
  }
  columns_ = columns_of({0, queries_.count()});
  return columns_;
}

void Window::apply_forms(int32_t cell) {
  const MaskForms& forms = extras_.forms;
  const int32_t key = first_ + cell * kCell;
  ShownKeys shown_keys(forms, key);
  const auto shown = [&](int32_t row) {
    const Head head = queries_.tile().segment.head(queries_.head(row));
    const int32_t query = queries_.query(row);
    const Cell kind = extras_.map.at(head, query, key);
    if (kind != Cell::kPartial) return kind == Cell::kFull ? ~uint64_t{0} : 0;
    uint64_t bits = forms.keys_shown(head, query, key);
    if (key + 32 < head.keys.length)
      bits |= uint64_t{forms.keys_shown(head, query, key + 32)} << 32;
    if (bits != 0 && extras_.mask.is_present()) bits &= extras_.mask.cell(head, query, key);
    if (bits != 0 && forms.hidden_queries.data != nullptr) bits &= shown_keys.of(head, query);
    return bits;
  };

  // Head by head if they differ. Otherwise the rows of a query, which are neighbours, share bits.
  const int32_t step = extras_.map.differs_by_head() ? queries_.step() : 1;
  for (int32_t first = 0; first < lesser(step, queries_.count()); ++first) {
    int32_t known = -1;
    uint64_t bits = 0;
    for (int32_t row = first; row < queries_.count(); row += step) {
      if (seen_[row].cells[cell] == 0) continue;
      if (queries_.query(row) != known) bits = shown(row);
      known = queries_.query(row);
      seen_[row].cells[cell] &= bits;
    }
  }
}

void Window::draw() {
  if (!extras_.problem.has_dropout()) return;
  const Span cells = cells_of(columns_);
  std::fill_n(kept_.begin(), queries_.count(), KeyBits{});
  for (int32_t cell = cells.begin; cell < cells.end; ++cell) {
    if (!extras_.dropout_mask.is_present()) {
      draw_pattern(cell);
      continue;
    }
    for (int32_t row = 0; row < queries_.count(); ++row) {
      if (seen_[row].cells[cell] == 0) continue;
      const Head head = queries_.tile().segment.head(queries_.head(row));
      kept_[row].cells[cell] =
          extras_.dropout_mask.cell(head, queries_.query(row), first_ + cell * kCell);
    }
  }
}

// One draw serves the four queries of a group.
void Window::draw_pattern(int32_t cell) {
  constexpr std::array kSteps{0, 1, 8, 9};
  std::bitset<kMaxTile> drawn;
  for (int32_t row = 0; row < queries_.count(); ++row) {
    if (drawn[row] || seen_[row].cells[cell] == 0) continue;
    const Head head = queries_.tile().segment.head(queries_.head(row));
    const int32_t query = queries_.query(row);
    std::array<uint64_t, kSteps.size()> kept;
    const Dropout& dropout = extras_.dropout;
    extras_.kernels.draw(dropout.pattern(head, extras_.problem.heads), query + dropout.first_query,
                         first_ + cell * kCell + dropout.first_key, kept.data());
    const int mine = place_in_group(query);
    for (int place = mine; place < std::ssize(kSteps); ++place) {
      const int64_t other = row + int64_t{kSteps[place] - kSteps[mine]} * queries_.step();
      if (other >= queries_.count()) break;
      kept_[other].cells[cell] = kept[place];
      drawn[other] = true;
    }
  }
}

Span Window::columns_of(Span rows) const {
  KeyBits any{};
  for (int32_t row = rows.begin; row < rows.end; ++row) {
    any.cells[0] |= seen_[row].cells[0];
    any.cells[1] |= seen_[row].cells[1];
  }
  return any.hull();
}

Span Window::rows_of(Span columns) const {
  const KeyBits wanted = key_bits_of(columns, 0);
  const auto is_blind = [&](int32_t row) {
    return ((seen_[row].cells[0] & wanted.cells[0]) | (seen_[row].cells[1] & wanted.cells[1])) == 0;
  };
  Span rows{0, queries_.count()};
  while (!rows.empty() && is_blind(rows.begin)) ++rows.begin;
  while (!rows.empty() && is_blind(rows.end - 1)) --rows.end;
  return rows;
}

bool Window::sees_all(Span rows, Span columns) const {
  const KeyBits wanted = key_bits_of(columns, 0);
  uint64_t hidden = 0;
  for (int32_t row = rows.begin; row < rows.end; ++row) {
    hidden |= (~seen_[row].cells[0] & wanted.cells[0]) | (~seen_[row].cells[1] & wanted.cells[1]);
  }
  return hidden == 0;
}

Pairs Window::pairs(Matrix s, Span rows, Span columns) const {
  return {.s = s,
          .rows = rows.size(),
          .columns = whole_vectors(columns),
          .first_key = first_,
          .seen = &seen_[rows.begin],
          .kept = extras_.problem.has_dropout() ? &kept_[rows.begin] : nullptr,
          .kept_scale = extras_.dropout.scale};
}

void Window::score(Matrix s, Span rows, Span columns, Matrix derivative) const {
  extras_.kernels.apply_terms(pairs(s, rows, columns), terms_, &places_[rows.begin], derivative);
}

void KeyColumns::load(const RowList& rows, Span columns, Matrix staging) const {
  const int32_t count = round_up(columns.size(), kernels_.lanes);
  const int32_t dim = dot_words(kernels_, dim_);
  rows.load_for_dots(kernels_, staging);
  clear(staging, {columns.size(), count}, dim);
  kernels_.transpose(staging, count, dim, matrix_.from(0, columns.begin));
}

void KeyColumns::multiply(Matrix c, Matrix a, int32_t rows, Span columns, int32_t run,
                          Lookahead* lookahead) const {
  find_dots(kernels_,
            {.c = c.from(0, columns.begin),
             .a = a,
             .b = matrix_.from(0, columns.begin),
             .rows = rows,
             .columns = columns.size(),
             .depth = dim_,
             .lookahead = lookahead},
            run);
}

}  // namespace fulmen::cpu
