#include "cpu/summands.hpp"

namespace fulmen::cpu {

Summands::Summands(const Kernels& kernels, Arena& arena, Side side, int32_t rows, int32_t dim,
                   int32_t columns, int32_t sums)
    : kernels_(kernels), side_(side), dim_(dim), values_(arena.matrix(rows, columns)) {
  if (kernels.pairs == nullptr) return;
  const int32_t words = round_up(rows, kPairedRun) / 2;
  const int32_t padded = round_up(dim, kPairedRun);
  paired_values_ = side == Side::kLeft ? arena.matrix(padded, words) : arena.matrix(words, padded);
  paired_weights_ = side == Side::kLeft ? arena.matrix(words, sums) : arena.matrix(sums, words);
}

void Summands::load(const RowList& list, int32_t first) {
  const Matrix values = values_.from(first, 0);
  if (kernels_.pairs == nullptr) {
    is_finite_ = list.load(kernels_, values);
    return;
  }
  list.load_for_dots(kernels_, values);
  is_finite_ = kernels_.pairs->pair_values(values, {first, first + list.count()}, dim_,
                                           side_ == Side::kLeft, paired_from(first));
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
                        .only = is_finite_ ? nullptr : sums.sight,
                        .queries = sums.queries,
                        .lookahead = sums.lookahead};
  kernels_.pairs == nullptr ? kernels_.multiply(product) : multiply_pairs(product, sums);
}

// The product starts at a whole run, under weights that are zero outside the rows.
void Summands::multiply_pairs(Product product, const Sums& sums) const {
  const PairKernels& pairs = *kernels_.pairs;
  const bool is_left = side_ == Side::kLeft;
  if (!sums.is_paired && is_left) {
    pairs.pair_rows(sums.weights, sums.rows.size(), sums.count, product.b = paired_weights_);
  } else if (!sums.is_paired) {
    pairs.pair_columns(sums.weights, sums.count, sums.rows, product.a = paired_weights_);
  }
  const int32_t skipped = sums.rows.begin % kPairedRun;
  Product finite = product;
  (is_left ? finite.a : finite.b) = paired_from(sums.rows.begin);
  finite.depth = ceil_div(skipped + sums.rows.size(), 2);
  pairs.multiply(finite);
  if (!is_finite_) pairs.add_non_finite(product, skipped);
}

Matrix Summands::paired_from(int32_t row) const {
  const int32_t word = row / kPairedRun * kPairedRun / 2;
  return side_ == Side::kLeft ? paired_values_.from(0, word) : paired_values_.from(word, 0);
}

}  // namespace fulmen::cpu
