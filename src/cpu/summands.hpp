// Rows of a tensor that products add up under weights: v in the forward pass, and k, q and dout in
// the backward pass.
#pragma once

#include "cpu/tiles.hpp"

namespace fulmen::cpu {

class Summands {
 public:
  // kLeft gives c = rows^T weights, and kRight c = weights rows. In fp32 one object serves both.
  enum class Side { kLeft, kRight };

  // `sums` is the most weighted sums that one product makes. The rows may need `columns` > `dim`.
  Summands(const Kernels& kernels, Arena& arena, Side side, int32_t rows, int32_t dim,
           int32_t columns, int32_t sums);

  // As find_dots() takes them, with room for fp32.
  Matrix values() const { return values_; }

  // The list becomes the rows from `first` on.
  void load(const RowList& list, int32_t first = 0);

  struct Sums {
    Matrix c;
    Matrix weights;  // Starts at the first of `rows`.
    Span rows;       // On the left, or with paired weights, they start as from_run() has it.
    int32_t count;
    Product::Queries queries;
    const Sight* sight;  // Null if no pair is hidden. A hidden one must have weight 0.
    Lookahead* lookahead = nullptr;
    bool is_paired = false;  // Whether paired kernels get the weights in their form, not in fp32.
    bool accumulate = true;
    const float* shrink = nullptr;
  };
  // Each sum is a row of c if the queries lie along those, and otherwise a column.
  void add_up(const Sums& sums) const;

 private:
  void multiply_pairs(Product product, const Sums& sums) const;
  // From the run that holds this row on.
  Matrix paired_from(int32_t row) const;

  const Kernels& kernels_;
  Side side_;
  int32_t dim_;
  Matrix values_;
  Matrix paired_values_{};
  Matrix paired_weights_{};
  bool is_finite_ = true;
};

}  // namespace fulmen::cpu
