// What the host tells the backward kernel for wide heads, besides what it tells the others.
#pragma once

#include "hopper/backward_parameters.h"

namespace fulmen::hopper {

constexpr int kWideDim = 512;
constexpr int kWideTile = kGroupRows;  // Of queries and of keys.
constexpr int kWideThreads = 3 * kGroupThreads;

// The tiles of one gradient. Where they are few, each is split into parts by the other side's
// tiles.
struct WideWork {
  Sections sections;
  uint32_t parts;
  uint32_t first_ticket;
  uint32_t first_split_tile;
};

struct WideParameters {
  BackwardParameters common;  // dK and dV have no maps.
  WideWork gradients[3];      // dK, dV and dQ, in the order of their tickets.
};

}  // namespace fulmen::hopper
