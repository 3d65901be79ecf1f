// What the host and the kernels of the optional results agree on: weights, and the gradients of the
// biases and the sinks.
#pragma once

#include "common/cache.h"
#include "common/features.h"
#include "common/utility_parameters.h"

namespace fulmen::sums {

// A row's weights are exp2((score - max) * log2(e) - log_sum). They lie as [batch, heads, tokens].
struct alignas(16) RowTerms {
  float max;
  float log_sum;  // Base 2. Infinite if the row is empty or in no sequence.
  float delta;    // dO . O - dLSE
};

struct RowParameters {
  Rows out;  // In the forward pass it has no columns.
  Rows dout;
  Element element;
  Statistics statistics;
  RowValues dlse;
  Packing queries;
  int32_t batch;
  int32_t heads;
  RowTerms* terms;
};

// Where sums go: a result of the caller's, or parts of it that are yet to be added.
struct Target {
  void* data;
  int64_t part_stride;
  int64_t strides[4];
  int32_t extents[4];  // Sequences, heads, queries, and keys or a table's entries.
  Element element;
  float factor;
};

struct AddParameters {
  const float* parts;  // Each is compact.
  int64_t elements;
  int32_t count;
  int32_t lanes;  // That share an element: a power of two, up to 32.
  Target to;
};

struct SinkParameters {
  const RowTerms* terms;
  const float* sinks;
  int64_t sink_stride;
  int32_t batch;
  int32_t heads;
  int32_t tokens;
  int32_t parts;
  Target to;
};

constexpr int kStages = 3;
constexpr int kSliceBytes = 128;  // Of a row of an operand, that a stage holds.
constexpr int kListedSteps = 64;
constexpr int kTableRun = 512;  // The entries of a table that a block owns.

enum class Shape {
  kTile,      // 64 x 64 of a tensor over the scores.
  kBiasTile,  // 128 x 128 of dbias, whose block keeps the bias in shared memory.
  kTable,
};

struct Config {
  Element element;
  bool backward;  // Sums dS, or else P.
  Shape shape;
  Features features;
  // Only for kBiasTile, on sm_90a. dP is then computed beside the exponentials.
  bool wgmma = false;
  bool cached = false;  // Only for the weights. K is then a cache of 16 or 32 bits.

  constexpr int side() const { return shape == Shape::kBiasTile ? 128 : 64; }
  constexpr int threads() const { return 2 * side(); }
  constexpr int shared_bytes() const {
    constexpr int kListBytes = 96 * kListedSteps + 2048;
    const int stages = kStages * side() * (2 * kSliceBytes + int{sizeof(RowTerms)});
    const int bias = shape == Shape::kBiasTile ? side() * side() * 2 : 0;
    const int table = shape == Shape::kTable ? 4 * (kTableRun + side() * (side() + 8)) : 0;
    return stages + bias + table + kListBytes;
  }
};

// The axes of the scores. Queries and keys go by tiles.
enum { kSequences, kHeads, kQueries, kKeys };

// A block has a place along each axis. It stays there if the result keeps the axis. Otherwise it
// visits every `blocks`-th place from its own, and its sums are one part of the result.
struct Axis {
  int32_t blocks;
  bool is_summed;
};

struct ScoreParameters {
  Rows factors[2][2];  // Q and K, then dO and V.
  int32_t qk_slices;
  int32_t slices;  // Of both products.
  const RowTerms* terms;
  Geometry geometry;
  FeatureParameters features;
  float scale;
  Axis axes[4];
  Target to;
  Cache cache;
  CacheRows cache_rows;
};

}  // namespace fulmen::sums
