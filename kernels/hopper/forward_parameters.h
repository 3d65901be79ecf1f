// What the host tells the forward kernel: when it compiles it, and when it launches it.
#pragma once

#include "common/features.h"
#include "common/schedule.h"
#include "common/tensor_map.h"
#include "hopper/limits.h"

namespace fulmen::hopper {

struct ForwardConfig {
  Element element;
  int qk_dim;  // Multiples of 64. TMA pads narrower heads with zeros.
  int v_dim;
  bool packed;
  bool ranges;
  bool scale_first;  // Scale the products before masking them, as a scale of 0 or less needs.
  Features features;

  int consumers;  // Warpgroups, each with 64 queries.
  int key_tile;
  int q_stages;
  int kv_stages;
  bool staged_output;  // O leaves through shared memory and TMA, not straight from registers.
  bool staged_bias;    // The first bias comes by TMA, not straight into registers.

  constexpr int query_tile() const { return consumers * kGroupRows; }
  constexpr int threads() const { return (1 + consumers) * kGroupThreads; }
};

struct ForwardParameters {
  TensorMap q;
  TensorMap k;
  TensorMap v;
  TensorMap out_map;  // If the output is staged.
  Rows out;
  Statistics statistics;
  Geometry geometry;
  Sections sections;
  Tickets tickets;
  float scale;
  FeatureParameters features;
  TensorMap bias;  // If it is staged.
};

}  // namespace fulmen::hopper
