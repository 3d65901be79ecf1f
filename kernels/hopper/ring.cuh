// How the warps of a block hand buffers, work and the tensor cores to each other.
#pragma once

#include "common/fragment.cuh"
#include "common/schedule.h"
#include "ptx/sync.cuh"

namespace fulmen::hopper {

// The barriers of a ring, kept apart from its buffers, which need 1024-byte alignment.
template <int kStages>
struct Gates {
  ptx::Barrier full[kStages];
  ptx::Barrier empty[kStages];

  // Both count warps.
  FULMEN_INLINE void initialize(int writers, int readers) {
    UNROLLED
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::initialize(full[stage], writers);
      ptx::initialize(empty[stage], readers);
    }
  }
};

// One warp's position in a ring of buffers.
template <class Slot, int kStages>
class Ring {
 public:
  FULMEN_INLINE Ring(Slot (&slots)[kStages], Gates<kStages>& gates, uint32_t position = 0)
      : slots_(slots), gates_(gates), position_(position) {}

  // The position before this one, in another ring.
  template <class Other>
  FULMEN_INLINE auto behind(Other (&slots)[kStages], Gates<kStages>& gates) const {
    static_assert(kPowerOfTwo);
    return Ring<Other, kStages>(slots, gates, position_ - 1);
  }

  FULMEN_INLINE uint32_t stage() const {
    if constexpr (kPowerOfTwo) return position_ % kStages;
    return position_ - parity() * kStages;
  }
  FULMEN_INLINE Slot& slot() const { return slots_[stage()]; }
  FULMEN_INLINE ptx::Barrier& full() const { return gates_.full[stage()]; }
  FULMEN_INLINE ptx::Barrier& empty() const { return gates_.empty[stage()]; }

  // The next position if `next`, or else this one.
  FULMEN_INLINE Ring ahead(bool next = true) const {
    Ring ring = *this;
    if (next) ring.advance();
    return ring;
  }

  FULMEN_INLINE void advance() {
    ++position_;
    if (!kPowerOfTwo && position_ == 2 * kStages) position_ = 0;
  }

  // A writer claims a slot, and then either has TMA fill it, or fills it and publishes it.
  FULMEN_INLINE Slot& claim() const {
    ptx::wait(empty(), parity() ^ 1);
    return slot();
  }
  FULMEN_INLINE void publish() {
    ptx::sync_warp();
    ptx::arrive(full(), ptx::lane() == 0);
    advance();
  }

  FULMEN_INLINE Slot& acquire() const {
    ptx::wait(full(), parity());
    return slot();
  }
  // If it is, it counts as acquired.
  FULMEN_INLINE bool is_full() const { return ptx::test(full(), parity()); }
  // Every lane must be done with the slot, as it is after a wgmma wait or ptx::sync_warp().
  FULMEN_INLINE void release() {
    ptx::arrive(empty(), ptx::lane() == 0);
    advance();
  }
  // For a slot that TMA refills, if the warp has loaded from it and may not have used the values
  // yet. The arrival would overtake loads that queue behind wgmma's.
  FULMEN_INLINE void release_after_reading() {
    ptx::publish_to_async_proxy();
    ptx::sync_warp();
    release();
  }
  // The same as release() for a slot that advance() has left behind.
  FULMEN_INLINE void release_last(bool condition = true) const {
    ptx::arrive(gates_.empty[(stage() + kStages - 1) % kStages], condition && ptx::lane() == 0);
  }

 private:
  static constexpr bool kPowerOfTwo = (kStages & (kStages - 1)) == 0;

  FULMEN_INLINE uint32_t parity() const {
    if constexpr (kPowerOfTwo) return position_ / kStages % 2;
    return position_ >= kStages ? 1 : 0;
  }

  Slot* slots_;
  Gates<kStages>& gates_;
  uint32_t position_;
};

// Carries work items from the scheduling warp to all others. An Item has a field `is_end`.
//
// The scheduler draws a ticket only when a loader asks for it, a few steps before the end of the
// item in hand. Any earlier, and a busy block would take work that an idle one could start now.
template <class Item>
struct WorkQueue {
  static constexpr int kStages = 4;
  using Cursor = Ring<Item, kStages>;

  Item items[kStages];
  Gates<kStages> gates;
  ptx::Barrier demand;

  FULMEN_INLINE void initialize(int readers) {
    gates.initialize(1, readers);
    ptx::initialize(demand, 1);
  }
  FULMEN_INLINE Cursor cursor() { return {items, gates}; }

  // One warp calls this once for each item.
  FULMEN_INLINE void ask_for_next() { ptx::arrive(demand, ptx::lane() == 0); }
};

// The counter is back at zero after `draws` of them.
FULMEN_INLINE uint32_t draw_ticket(const Tickets& tickets, uint32_t draws) {
  uint32_t drawn = 0;
  if (ptx::lane() == 0) drawn = ptx::count_and_wrap(tickets.counter, draws - 1);
  return ptx::uniform(static_cast<int>(drawn));
}

template <class Item>
class Scheduler {
 public:
  FULMEN_INLINE explicit Scheduler(WorkQueue<Item>& queue)
      : queue_(queue), cursor_(queue.cursor()) {}

  // Calls work(ticket) for each ticket that falls to this block, and then ends the queue.
  // Block b starts on ticket b, unless kDrawFirst. Blocks that wait for each other need that, since
  // the one with an earlier number may not have started.
  template <bool kDrawFirst = false, class Work>
  FULMEN_INLINE void run(const Tickets& tickets, Work work) {
    const uint32_t dealt = kDrawFirst ? 0 : gridDim.x;
    const auto draw = [&] {
      return dealt + draw_ticket(tickets, tickets.count - dealt + gridDim.x);
    };
    for (uint32_t ticket = kDrawFirst ? draw() : blockIdx.x; ticket < tickets.count;
         ticket = draw()) {
      work(ticket);
    }
    end();
  }

  FULMEN_INLINE void end() {
    draft().is_end = true;
    cursor_.publish();
  }

  // The item to fill in. Every lane writes the same values.
  FULMEN_INLINE Item& draft() { return cursor_.claim(); }

  // Hands the item out, calls start(item), and blocks until the next is wanted.
  template <class Start>
  FULMEN_INLINE void hand_out(Start start) {
    Item& item = cursor_.slot();
    item.is_end = false;
    cursor_.publish();
    start(item);
    ptx::wait(queue_.demand, parity_);
    parity_ ^= 1;
  }

 private:
  WorkQueue<Item>& queue_;
  typename WorkQueue<Item>::Cursor cursor_;
  uint32_t parity_ = 0;
};

// Calls work(item) for each item of the queue.
template <class Item, class Work>
FULMEN_INLINE void for_each_item(WorkQueue<Item>& queue, Work work) {
  for (auto cursor = queue.cursor(); !ptx::uniform(cursor.acquire().is_end); cursor.release()) {
    work(cursor.slot());
    ptx::sync_warp();
  }
}

// Warpgroups issue their products in turn, so that one's exponentials run beside another's products
// instead of all waiting for the same unit. With kGroups = 1 it does nothing.
template <int kGroups>
class Turns {
 public:
  FULMEN_INLINE explicit Turns(int group) : group_(group) {
    if (group == kGroups - 1) pass();
  }

  FULMEN_INLINE void take() const {
    if constexpr (kGroups > 1) ptx::sync_named<256>(1 + group_);
  }
  FULMEN_INLINE void pass() const {
    if constexpr (kGroups > 1) ptx::arrive_named<256>(group_ == kGroups - 1 ? 1 : 2 + group_);
  }

 private:
  int group_;
};

}  // namespace fulmen::hopper
