// Twins are the two blocks of a cluster. They take the same tickets, and go through them in step.
#pragma once

#include "hopper/tile.cuh"
#include "ptx/cluster.cuh"

namespace fulmen::hopper {

FULMEN_INLINE uint32_t twin_rank() { return blockIdx.x % 2; }

// For a ring whose slots are written from both blocks. Its gates count the readers of both.
FULMEN_INLINE void release_to_twins(auto& ring) {
  ptx::arrive_in_block(ring.empty(), ptx::lane() % 2, ptx::lane() < 2);
  ring.advance();
}

// As start_load(), into both blocks. Each one's barrier must be told to expect the bytes.
template <class Tile, bool kPacked>
FULMEN_INLINE void start_load_twice(Tile& tile, const TensorMap& map, const Place<kPacked>& place,
                                    ptx::Barrier& barrier) {
  UNROLLED
  for (int slab = 0; slab < Tile::kSlabs; ++slab) {
    ptx::load_box_twice(tile.slabs[slab], map, place.of_slab(map, slab), barrier);
  }
}

// The first twin draws each ticket, and posts it to the second.
class TicketPost {
 public:
  FULMEN_INLINE void initialize() {
    gates_.initialize(1, 1);
    posted_ = 0;
  }

  // One warp of each twin calls it. No ticket is dealt, since a cluster may start late.
  FULMEN_INLINE uint32_t draw(const Tickets& tickets) {
    const Ring ring(letters_, gates_, posted_);
    uint32_t ticket = 0;
    if (twin_rank() == 0) {
      Letter& letter = ring.claim();
      ticket = draw_ticket(tickets, tickets.count + gridDim.x / 2);
      if (ptx::elect()) {
        letter.ticket = ticket;
        ptx::publish_to_async_proxy();
        ptx::copy_to_block(&letter, &letter, sizeof(letter), ring.full(), 1);
      }
    } else {
      if (ptx::elect()) ptx::arrive_expecting(ring.full(), sizeof(Letter));
      ticket = ptx::uniform(static_cast<int>(ring.acquire().ticket));
      ptx::publish_to_async_proxy();  // Or the next letter could overtake that load.
      ptx::arrive_in_block(ring.empty(), 0, ptx::lane() == 0);
    }
    if (ptx::lane() == 0) ++posted_;
    ptx::sync_warp();
    return ticket;
  }

 private:
  struct alignas(16) Letter {
    uint32_t ticket;
  };

  Letter letters_[1];
  Gates<1> gates_;
  uint32_t posted_;  // Here, since that warp is short of registers.
};

}  // namespace fulmen::hopper
