// What the host tells the backward kernel for wide heads, besides what it tells the others.
#pragma once

#include "hopper/backward_parameters.h"

namespace fulmen::hopper {

constexpr int kWideDim = 512;
constexpr int kWideTile = kGroupRows;  // Of queries and of keys.
constexpr int kWideThreads = 3 * kGroupThreads;

// Tickets go to every tile of dK, then of dV, then of dQ.
struct WideParameters {
  BackwardParameters common;  // Its sections are those of the keys, and dK and dV have no maps.
  Sections query_sections;
  uint32_t key_tiles;
};

}  // namespace fulmen::hopper
