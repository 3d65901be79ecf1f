// The blocks of a cluster, which run at the same time and reach each other's shared memory. A place
// there is named by the same place in the caller's own.
#pragma once

#include "ptx/tma.cuh"

namespace fulmen::ptx {

FULMEN_INLINE uint32_t address_in_block(const void* own, uint32_t rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(rank));
  return address;
}

// Every thread of the cluster calls it. A block must do so before another reaches into it, and must
// not end while one still may.
FULMEN_INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

FULMEN_INLINE void arrive_in_block(Barrier& barrier, uint32_t rank, bool condition) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::
          "r"(address_in_block(&barrier, rank)),
      "r"(static_cast<uint32_t>(condition))
      : "memory");
}

// By TMA. `to` and the barrier are those of block `rank`, which is not the caller's. Only that
// barrier tells when `from` has been read.
FULMEN_INLINE void copy_to_block(void* to, const void* from, uint32_t bytes, Barrier& barrier,
                                 uint32_t rank) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
      " [%0], [%1], %2, [%3];" ::"r"(address_in_block(to, rank)),
      "r"(shared_address(from)), "r"(bytes), "r"(address_in_block(&barrier, rank))
      : "memory");
}

// As load_box(), into both blocks of a cluster of two.
FULMEN_INLINE void load_box_twice(void* to, const TensorMap& map, Coordinates<4> c,
                                  Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(shared_address(to)),
      "l"(&map), "r"(shared_address(&barrier)), "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]),
      "r"(c.at[3]), "h"(uint16_t{3})
      : "memory");
}

FULMEN_INLINE void load_box_twice(void* to, const TensorMap& map, Coordinates<5> c,
                                  Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(shared_address(to)),
      "l"(&map), "r"(shared_address(&barrier)), "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]),
      "r"(c.at[3]), "r"(c.at[4]), "h"(uint16_t{3})
      : "memory");
}

}  // namespace fulmen::ptx
