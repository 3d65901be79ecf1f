// The emulator's ptx/cluster.cuh.
#pragma once

#include "ptx/tma.cuh"

namespace fulmen::ptx {

using emulator::sync_cluster;

inline void arrive_in_block(Barrier& barrier, uint32_t rank, bool condition) {
  if (condition) emulator::arrive_in_block(shared_address(&barrier), rank);
  emulator::yield();
}

inline void copy_to_block(void* to, const void* from, uint32_t bytes, Barrier& barrier,
                          uint32_t rank) {
  emulator::copy_to_block(shared_address(to), shared_address(from), bytes, shared_address(&barrier),
                          rank);
}

template <int kRank>
void load_box_twice(void* to, const TensorMap& map, Coordinates<kRank> c, Barrier& barrier) {
  emulator::load_box_twice(shared_address(to), &map, c.at, kRank, shared_address(&barrier));
}

}  // namespace fulmen::ptx
