// The vector arithmetic that the passes are made of. simd/ builds it once for each instruction set;
// everything else in the back end is built once and calls it through this table.
//
// Files built with wider instruction sets include this header, so it holds only plain data and
// functions that are always inlined.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/dropout.h"
#include "common/reading.h"
#include "common/terms.h"
#include "common/tile_map.h"

namespace fulmen::cpu {

// A matrix of fp32 in a worker's scratch. Its rows are padded to whole vectors.
struct Matrix {
  float* data;
  int64_t pitch;

  FULMEN_INLINE float* row(int64_t i) const { return data + i * pitch; }
  FULMEN_INLINE Matrix from(int64_t i, int64_t column) const { return {row(i) + column, pitch}; }
};

// Some rows of one of the caller's tensors. A null row is not touched, and reads as zeros.
struct Rows {
  std::byte* const* starts;
  int32_t count;
  int32_t dtype;
  int32_t dim;
  int64_t stride;                 // Between the elements of a row.
  const float* scales = nullptr;  // With 8-bit codes: one for each row.
};

constexpr int32_t kWindow = 2 * kCell;

// One bit for each column of a window.
struct KeyBits {
  uint64_t cells[2];

  // Those from `column` to the end of its cell, as far as they fit.
  FULMEN_INLINE uint32_t from(uint32_t column) const {
    return static_cast<uint32_t>(cells[column / kCell] >> column % kCell);
  }
  FULMEN_INLINE bool is_full() const { return (cells[0] & cells[1]) == ~uint64_t{0}; }
  FULMEN_INLINE Span hull() const {
    if ((cells[0] | cells[1]) == 0) return {0, 0};
    return {
        cells[0] != 0 ? __builtin_ctzll(cells[0]) : kCell + __builtin_ctzll(cells[1]),
        cells[1] != 0 ? kWindow - __builtin_clzll(cells[1]) : kCell - __builtin_clzll(cells[0])};
  }
};

// The rows of k or v that a few queries read in place: those of several neighbouring heads, each of
// which has `queries` rows in scratch, one head after another.
struct Stream {
  Rows rows;  // Of the first head.
  int64_t head_bytes;
  int32_t heads;
  int32_t queries;
};

// Which pairs of a tile are visible: query i sees the tile's key j if begin[i] <= first_key + j <
// end[i]. Pairs whose key lies in `clear` are known to be, and pay no masking.
struct Sight {
  const int32_t* begin = nullptr;
  const int32_t* end = nullptr;
  int32_t first_key = 0;
  Span clear{};
  const KeyBits* bits =
      nullptr;  // Only for products: if set, bit first_key + j of bits[i] decides.
};

// Memory that will be wanted soon. Rows of a tensor often lie a page apart, where the hardware does
// not foresee them, so products ask for them bit by bit while they compute.
struct Lookahead {
  struct Row {
    const std::byte* start;
    int64_t bytes;
  };

  const Row* next;
  const Row* end;
};

// c[i][j] = sum over t of a(i, t) * b[t][j]. Every sum starts from zero and runs in order of t, so
// it has the same bits whichever factor lies along the lanes, and however c is cut up.
struct Product {
  // Which index counts the queries, in a product whose weights are one for each query and key.
  enum class Queries { kAlongRows, kAlongColumns, kAlongDepth };

  Matrix c;
  Matrix a;
  Matrix b;
  int32_t rows;
  int32_t columns;  // A whole number of vectors.
  int32_t depth;
  bool transpose_a = false;       // a(i, t) is a[t][i] if set, and a[i][t] if not.
  bool accumulate = false;        // Adds the sums to c.
  const float* shrink = nullptr;  // With `accumulate`: first multiplies column j of c by shrink[j].

  // If set, the terms of hidden pairs are left out. That is slow, and needed only where their zero
  // weights would meet an infinity or a NaN.
  const Sight* only = nullptr;
  Queries queries = Queries::kAlongRows;

  Lookahead* lookahead = nullptr;
};

// The dot products of some queries with some keys.
struct Scores {
  Matrix dots;
  int32_t queries;
  int32_t keys;
  float scale;
  Sight sight;
  Lookahead* lookahead = nullptr;
};

// The running softmax of each query.
struct Softmax {
  float* max;
  float* sum;
  float* shrink;  // What the last tile's rise in `max` multiplies earlier weights by.
};

// What the backward pass knows of a query: p = exp(s - shift) * factor and ds = p * (dp - delta).
struct RowTerms {
  float shift;
  float factor;  // 0 marks a row that sees no key.
  float delta;
};

// Some rows of a window, and one value for each of their pairs in `columns`.
struct Pairs {
  Matrix s;
  int32_t rows;
  Span columns;       // Whole vectors that hold every visible pair.
  int32_t first_key;  // Of column 0.
  const KeyBits* seen;
  const KeyBits* kept;  // Null without dropout.
  float kept_scale;
};

struct Terms {
  const ScoreTerms* shared;
  float scale;
  bool square_root;         // Of ALiBi's distance.
  int32_t dtypes[kBiases];  // Of the biases.
};

// What the score terms need to know of a row.
struct RowPlace {
  int64_t position;
  int64_t offsets[kBiases];  // Of its entries in each bias.
  float slope;
};

// Paired factors are padded with zeros to whole runs of this many terms, which is AMX's step.
constexpr int32_t kPairedRun = 32;

// Products in bf16. Each word of a factor holds two neighbouring terms: of a row in a, and of a
// column in b. The processor takes subnormal factors and sums for zeros.
struct PairKernels {
  // Copies bf16 rows whose stride is 1, which gives them a's form.
  void (*load)(const Rows& from, Matrix to);
  // Round fp32 to a's form, in place or not, and to b's. Where there is a span of terms, `from`
  // starts at its first, and `to` at the run that holds that.
  void (*pair_columns)(Matrix from, int32_t rows, Span terms, Matrix to);
  void (*pair_rows)(Matrix from, int32_t terms, int32_t columns, Matrix to);
  // From rows in a's form to b's, or to a's with `transpose`. Infinities and NaNs become zeros.
  // Returns whether there were none.
  bool (*pair_values)(Matrix from, Span terms, int32_t columns, bool transpose, Matrix to);

  // The depth counts words, and is not 0. It neither transposes a nor leaves out terms, and may
  // round the rows of a and c up to a multiple of 16.
  void (*multiply)(const Product& product);
  // Adds the terms that pair_values() left out. The values are its input, and a if that is
  // transposed and otherwise b. The weights are paired, and start `first` terms before them.
  void (*add_non_finite)(const Product& product, int32_t first);
  // Unless it is null, a thread may multiply only between hold(true) and hold(false).
  void (*hold)(bool is_held);

  // As in Kernels, for a panel of at most one run, but the results take b's form. `ds` gets the
  // gradient in a's form too.
  void (*absorb_columns)(const Scores& scores, const Softmax& softmax);
  void (*differentiate)(const Scores& scores, const RowTerms* terms, Matrix dp, Matrix ds);
};

struct Kernels {
  const char* name;
  int32_t lanes;
  int32_t panel_vectors;  // The columns of a product that the registers hold at once.

  // Converts rows to fp32 and pads them with zeros. Returns whether all elements are finite.
  bool (*load)(const Rows& from, Matrix to);
  void (*add)(const Rows& from, Matrix to);  // Of fp32 rows.
  // Divides row i by divisors[i], if there are any, and rounds it to the tensor's type.
  void (*store)(Matrix from, const float* divisors, const Rows& to);
  // `from` has this many rows and columns, both multiples of `lanes`.
  void (*transpose)(Matrix from, int32_t rows, int32_t columns, Matrix to);
  // The rows are at consecutive positions.
  void (*rotate)(const Rates& rates, int32_t first_position, int32_t rows, Matrix matrix);

  void (*multiply)(const Product& product);
  // For a few queries, straight from the tensors: dots = q k^T, summed as multiply() does, and
  // o += p v. `next` is what the caller will read afterwards.
  void (*dot_keys)(Matrix q, const Stream& k, const Stream& next, Matrix dots);
  void (*add_values)(Matrix p, const Stream& v, const Stream& next, Matrix o);
  // The dot products of `lanes` rows of a with the same rows of b, summed as multiply() does.
  void (*dot_rows)(Matrix a, Matrix b, int32_t columns, float* dots);

  // Turn dots into exp(score - new max) and update the softmax. The first takes dots[key][query]
  // for one panel of queries, the second dots[query][key].
  void (*absorb_columns)(const Scores& scores, const Softmax& softmax);
  void (*absorb_rows)(const Scores& scores, const Softmax& softmax);
  // Turns dots[query][key] into p, and dp into the gradient of the dots.
  void (*differentiate)(const Scores& scores, const RowTerms* terms, Matrix dp);

  // Turns dots into scores, or -inf where hidden. With softcap, it writes the derivative of the cap
  // at each visible pair, unless `derivative` is null.
  void (*apply_terms)(const Pairs& pairs, const Terms& terms, const RowPlace* places,
                      Matrix derivative);
  // What dropout keeps of one cell's keys, for each of the four queries in the group of `query`.
  void (*draw)(const Pattern& pattern, int32_t query, int32_t first_key, uint64_t* kept);
  void (*drop)(const Pairs& pairs);
  // Turns scores into p before dropout.
  void (*weigh)(const Pairs& pairs, const RowTerms* terms);
  // Turns scores into p after dropout, and dp into the scores' gradient, times `scale` and, unless
  // it is null, `derivative`. Both are 0 where hidden.
  void (*differentiate_pairs)(const Pairs& pairs, const RowTerms* terms, Matrix dp, float scale,
                              Matrix derivative);

  // If the set has products in bf16: those, and the same table without them.
  const PairKernels* pairs = nullptr;
  const Kernels* unpaired = nullptr;
};

FULMEN_INLINE constexpr Kernels with_pairs(const Kernels& unpaired, const char* name,
                                           const PairKernels& pairs) {
  Kernels kernels = unpaired;
  kernels.name = name;
  kernels.panel_vectors = kPairedRun / unpaired.lanes;
  kernels.absorb_columns = pairs.absorb_columns;
  kernels.pairs = &pairs;
  kernels.unpaired = &unpaired;
  return kernels;
}

// How many of the `remaining` vectors the next panel takes. A panel of one vector keeps too few
// sums in flight to fill the multipliers, so the last two panels share what would leave one.
FULMEN_INLINE constexpr int32_t next_panel(int32_t remaining, int32_t widest) {
  return remaining == widest + 1 ? ceil_div(remaining, 2) : lesser(remaining, widest);
}

}  // namespace fulmen::cpu
