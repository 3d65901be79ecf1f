// What the host tells the three backward kernels: when it compiles them, and when it launches them.
#pragma once

#include "common/features.h"
#include "common/record_header.h"
#include "common/schedule.h"
#include "common/tensor_map.h"
#include "hopper/limits.h"

namespace fulmen::hopper {

// How the warpgroups share the five products. The wider the head, the less else fits beside the
// accumulators of dK and dV.
enum class Roles {
  kOwnDq,     // Two take 64 keys each and compute dK and dV. A third computes dQ.
  kSharedDq,  // The same two, which share dQ out between them, and have the third's registers.
  kSplit,     // One computes dV and one dK, of the same 64 keys. A third computes dQ.
};

struct BackwardConfig {
  Element element;
  int qk_dim;  // Multiples of 64. TMA pads narrower heads with zeros.
  int v_dim;
  bool packed;
  bool ranges;
  bool ordered;  // Key tiles add to dQ in a fixed order, and no third kernel runs.
  Features features;

  Roles roles;
  int query_tile;
  int kv_stages;
  int q_stages;  // Of Q and dO.
  int ds_stages;
  int dq_stages;     // Of 64 x 64 pieces of dQ, for each warpgroup that computes them.
  bool staged_bias;  // The first bias comes by TMA, not straight into registers.

  constexpr int key_tile() const { return roles == Roles::kSplit ? kGroupRows : 2 * kGroupRows; }
  constexpr int threads() const { return (roles == Roles::kSharedDq ? 3 : 4) * kGroupThreads; }
  constexpr int record_bytes() const { return fulmen::record_bytes(query_tile, ranges); }
};

struct BackwardParameters {
  TensorMap q;
  TensorMap k;
  TensorMap v;
  TensorMap dout_map;
  TensorMap dk;
  TensorMap dv;
  Rows out;
  Rows dout;
  Rows dq;
  Statistics statistics;
  RowValues dlse;
  Geometry geometry;

  // Each tile slot of each head has a record, and a tile of fp32 sums for dQ.
  void* records;
  void* dq_sums;
  uint32_t record_count;
  int32_t query_slots;  // Of one head.

  // The first `paired_tickets` stand for two key tiles each, the rest for one.
  uint32_t paired_tickets;
  Sections sections;
  Tickets tickets;
  float scale;
  FeatureParameters features;
  TensorMap bias;  // If it is staged.
  Rows wide_dk;    // In place of their maps, if the results are fp32.
  Rows wide_dv;
};

}  // namespace fulmen::hopper
