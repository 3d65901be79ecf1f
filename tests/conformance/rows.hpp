// What the masks, the score terms and dropout say of each row of scores, written from fulmen.h.
#pragma once

#include <optional>

#include "conformance/attention.hpp"

namespace fulmen::conformance {

// A term of the scores. Both lists have an entry for each of the row's keys, or none if absent.
struct Term {
  Values values;               // With the multiplier.
  std::vector<size_t> places;  // In the tensor.
};

struct Row {
  // The row's place in q and in the statistics, and that of each key that it sees in k.
  size_t query = 0;
  size_t statistic = 0;
  std::vector<size_t> keys;
  int sequence = 0;
  int head = 0;
  std::optional<double> sink;
  std::array<Term, 4> terms;          // ALiBi, bias, bias2 and relative_bias.
  Values kept;                        // What dropout multiplies each weight by, if there is any.
  std::vector<size_t> weight_places;  // If the weights are a result.
};

// Visits every row of every sequence. A score with a term of -inf counts as hidden, if asked.
void for_each_row(const Attention& attention, bool infinity_hides,
                  const std::function<void(const Row&)>& visit);

// q, k, v or dout with its tail, times its scales. q is rotated, and a cache gathered.
Values real_values(const Attention& attention, const Array& array);

// The columns of both, side by side.
Values joined(const Array& front, const Array& tail);

}  // namespace fulmen::conformance
