// What the host tells the three backward kernels: when it compiles them, and when it launches them.
#pragma once

#include "common/features.h"
#include "common/geometry.h"
#include "common/record_header.h"
#include "common/schedule.h"

namespace fulmen::portable {

struct BackwardConfig {
  Element element;
  int qk_dim;  // Multiples of 64. Narrower heads are padded with zeros.
  int v_dim;
  bool sliced;  // Heads may be wider, and are taken in slices of these widths.

  int pairs;  // Of warps: one for dV and one for dK, of the same keys.
  int bands;  // Of 16 keys, in each pair.
  int query_tile;
  int stages;           // Of Q and dO: 1 or 2.
  int dq_columns;       // That a warp computes at a time.
  bool shared_dq;       // The dV warps compute half of dQ. Otherwise the dK warps compute all.
  int resident_blocks;  // That registers and shared memory must leave room for, on one SM.
  bool vector_atomics = false;
  bool ordered = false;  // Key tiles add to dQ in a fixed order.
  bool looping = false;  // There are fewer blocks than items.
  Features features = {};

  constexpr int key_tile() const { return pairs * bands * 16; }
  constexpr int threads() const { return pairs * 64; }
  constexpr int shared_bytes() const {
    const int elements =
        (key_tile() + stages * query_tile) * (qk_dim + v_dim) + 2 * key_tile() * query_tile;
    return elements * bytes_of(element) + stages * round_up(record_bytes(query_tile, false), 128) +
           256;  // For what the block knows of its work.
  }
};

struct BackwardParameters {
  Rows q;
  Rows k;
  Rows v;
  Rows out;
  Rows dout;
  Rows dq;
  Rows dk;
  Rows dv;
  Statistics statistics;
  RowValues dlse;
  Geometry geometry;

  // Each tile slot of each head has a record, and for each slice a tile of fp32 sums for dQ.
  void* records;
  void* dq_sums;
  int32_t query_slots;  // Of one head.
  int32_t qk_slices;
  int32_t v_slices;

  Sections sections;
  float scale;

  // Only if ordered.
  uint32_t* counter;  // Of tickets.
  int32_t* progress;  // One word for each block of the main kernel.
  uint32_t blocks;

  FeatureParameters features;
};

}  // namespace fulmen::portable
