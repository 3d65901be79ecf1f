// What the host tells the forward kernel: when it compiles it, and when it launches it.
#pragma once

#include "common/cache_parameters.h"
#include "common/features.h"
#include "common/geometry.h"
#include "common/schedule.h"

namespace fulmen::portable {

struct ForwardConfig {
  Element element;
  int qk_dim;  // Multiples of 64. Narrower heads are padded with zeros.
  int v_dim;
  bool sliced;  // Heads may be wider, and are taken in slices of these widths.

  int warps;
  int bands;  // Of 16 queries, in each warp.
  int key_tile;
  int stages;           // Of K and V: 1 or 2.
  int resident_blocks;  // That registers and shared memory must leave room for, on one SM.
  CacheKind cache = CacheKind::kNone;
  bool looping = false;  // There are fewer blocks than items.
  Features features = {};

  constexpr int query_tile() const { return warps * bands * 16; }
  constexpr int threads() const { return warps * 32; }
  constexpr int shared_bytes() const {
    const int elements = query_tile() * qk_dim + stages * key_tile * (qk_dim + v_dim);
    // The rest is for what the block knows of its work, and for the values of 8-bit codes.
    return elements * bytes_of(element) + (cache == CacheKind::kEightBit ? 768 : 256);
  }
};

struct ForwardParameters {
  Rows q;
  Rows k;
  Rows v;
  Rows out;
  Statistics statistics;
  Geometry geometry;
  Sections sections;
  int32_t v_slices;
  // One of the two is the scale, and the other is 1. See is_fusable(). With terms, the first is.
  float scale_before_mask;
  float scale_in_exponent;
  FeatureParameters features;
  CacheParameters cached;
  uint32_t items;
  MovedTensors moved;
};

}  // namespace fulmen::portable
