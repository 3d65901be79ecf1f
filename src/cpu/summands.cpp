#include "cpu/summands.hpp"

namespace fulmen::cpu {

Summands::Summands(const Kernels& kernels, Arena& arena, Side side, int32_t rows, int32_t dim,
                   int32_t columns, int32_t sums)
    : kernels_(kernels), side_(side), dim_(dim), values_(arena.matrix(rows, columns)) {
  if (kernels.pairs == nullptr) return;
  const int32_t words = round_up(rows, kPairedRun) / 2;
  paired_values_ = side == Side::kLeft ? arena.matrix(dim, words) : arena.matrix(words, dim);
  paired_weights_ = side == Side::kLeft ? arena.matrix(words, sums) : arena.matrix(sums, words);
}

void Summands::load(const RowList& list, int32_t first) {
  is_regular_ = list.load(kernels_, values_.from(first, 0));
  if (kernels_.pairs == nullptr) return;
  const int32_t word = first / kPairedRun * kPairedRun / 2;
  const bool is_left = side_ == Side::kLeft;
  is_regular_ = kernels_.pairs->pair_values(
      values_.from(first, 0), {first, first + list.count()}, dim_, is_left,
      is_left ? paired_values_.from(0, word) : paired_values_.from(word, 0));
}

void Summands::add_up(const Sums& sums) const {
  const bool is_left = sums.queries != Product::Queries::kAlongRows;
  const Matrix values = values_.from(sums.rows.begin, 0);
  const Product product{.c = sums.c,
                        .a = is_left ? values : sums.weights,
                        .b = is_left ? sums.weights : values,
                        .rows = is_left ? dim_ : sums.count,
                        .columns = is_left ? sums.count : round_up(dim_, kernels_.lanes),
                        .depth = sums.rows.size(),
                        .transpose_a = is_left,
                        .accumulate = sums.accumulate,
                        .shrink = sums.shrink,
                        .only = is_regular_ ? nullptr : sums.sight,
                        .queries = sums.queries,
                        .lookahead = sums.lookahead};
  if (kernels_.pairs == nullptr) return kernels_.multiply(product);
  multiply_pairs(product, sums.rows);
  if (!is_regular_) kernels_.pairs->add_irregular(product);
}

// The product runs from a whole run of rows, under weights that are zero outside `rows`.
void Summands::multiply_pairs(Product product, Span rows) const {
  const PairKernels& pairs = *kernels_.pairs;
  const int32_t word = rows.begin / kPairedRun * kPairedRun / 2;
  if (side_ == Side::kLeft) {
    pairs.pair_weights(product.b, rows, product.columns, paired_weights_);
    product.a = paired_values_.from(0, word);
    product.b = paired_weights_;
  } else {
    pairs.pair_columns(product.a, product.rows, rows, paired_weights_);
    product.a = paired_weights_;
    product.b = paired_values_.from(word, 0);
  }
  product.depth = ceil_div(rows.end, 2) - word;
  pairs.multiply(product);
}

}  // namespace fulmen::cpu
