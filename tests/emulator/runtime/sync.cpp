// How lanes, warps and blocks wait for each other.
#include <cstring>

#include "runtime/grid.hpp"

namespace emulator {
namespace {

MemoryBarrier& barrier_at(uint32_t address, Block& block = *self->block) {
  auto& barriers = block.memory_barriers;
  const auto found = barriers.find(SharedMemory::offset_of(address));
  if (found == barriers.end()) {
    fault("no mbarrier has been initialised at offset ", SharedMemory::offset_of(address));
  }
  return found->second;
}

void flip_if_complete(MemoryBarrier& barrier) {
  if (barrier.missing != 0 || barrier.bytes != 0) return;
  barrier.missing = barrier.arrivals;
  ++barrier.phase;
  grid->wake(barrier.waiting);
}

void release_loads(MemoryBarrier& barrier) {
  for (Action& load : barrier.loads) grid->later(std::move(load));
  barrier.loads.clear();
}

void arrive(MemoryBarrier& barrier) {
  if (barrier.missing == 0) fault("an mbarrier gets more than its ", barrier.arrivals, " arrivals");
  --barrier.missing;
  flip_if_complete(barrier);
}

int threads_expected(const Block& block, const NamedBarrier& barrier) {
  return barrier.expected == kWholeBlock ? block.running_warps * kLanes : barrier.expected;
}

}  // namespace

bool converge(const char* instruction, void* operands) {
  Warp& warp = *self->warp;
  if (warp.arrived == 0) warp.instruction = instruction;
  if (warp.instruction != instruction && std::strcmp(warp.instruction, instruction) != 0) {
    fault("divergence: this lane is at ", instruction, ", and others at ", warp.instruction);
  }
  warp.operands[self->index % kLanes] = operands;
  warp.arrived |= 1U << self->index % kLanes;
  if (warp.arrived == ~0U) return true;
  grid->suspend(
      [&] { return concat("waiting in ", instruction, " for lanes ", Hex{~warp.arrived}); });
  return false;
}

void disperse() {
  grid->wake(*self->warp, std::exchange(self->warp->arrived, 0));
  grid->suspend([] { return "ready"; });
}

void yield() {
  grid->wake(*self->warp, 1U << self->index % kLanes);
  grid->suspend([] { return "ready"; });
}

const uint64_t* gather(const char* what, uint64_t value) {
  auto& values = self->warp->gathered[self->gathers++ % 2];
  values[self->index % kLanes] = value;
  if (converge(what, nullptr)) disperse();
  return values.data();
}

void initialize_barrier(uint32_t barrier, int arrivals) {
  self->block->shared.check("an mbarrier", barrier, 8, 8);
  if (arrivals < 1) fault("an mbarrier is initialised with ", arrivals, " arrivals");
  self->block->memory_barriers[SharedMemory::offset_of(barrier)] = {.arrivals = arrivals,
                                                                    .missing = arrivals};
}

void arrive_at_barrier(uint32_t barrier, uint32_t bytes) {
  MemoryBarrier& state = barrier_at(barrier);
  state.bytes += bytes;
  arrive(state);
}

Block& block_of_rank(uint32_t rank) {
  const Cluster& cluster = *self->block->cluster;
  if (rank >= cluster.blocks.size()) fault("the cluster has no block of rank ", rank);
  if (cluster.barrier.phase == 0) fault("a block is reached into before any sync_cluster()");
  if (cluster.blocks[rank] == nullptr) fault("the cluster's block of rank ", rank, " has ended");
  return *cluster.blocks[rank];
}

void arrive_in_block(uint32_t barrier, uint32_t rank) {
  arrive(barrier_at(barrier, block_of_rank(rank)));
}

void sync_cluster() {
  gather("a cluster's barrier", 0);
  Cluster& cluster = *self->block->cluster;
  NamedBarrier& barrier = cluster.barrier;
  barrier.expected = static_cast<int>(cluster.blocks.size() * self->block->threads.size());
  ++barrier.arrived;
  barrier.waiting.push_back(self);
  open_if_complete(*self->block, barrier);
  grid->suspend([&] {
    return concat("waiting for its cluster, of which ", barrier.arrived, " threads have come");
  });
}

bool test_barrier(uint32_t barrier, uint32_t parity) {
  return barrier_at(barrier).phase % 2 != parity;
}

void wait_on_barrier(uint32_t barrier, uint32_t parity) {
  MemoryBarrier& state = barrier_at(barrier);
  while (state.phase % 2 == parity) {
    release_loads(state);
    state.waiting.push_back(self);
    grid->suspend([&] {
      return concat("waiting on the mbarrier at offset ", SharedMemory::offset_of(barrier),
                    ", whose phase ", state.phase, " lacks ", state.missing, " of ", state.arrivals,
                    " arrivals and ", state.bytes, " bytes");
    });
  }
}

void land_on_barrier(Block& block, uint32_t barrier, uint32_t bytes, Action copy) {
  MemoryBarrier& state = barrier_at(barrier, block);
  ++block.unfinished_loads;
  state.loads.emplace_back([&state, &block, bytes, copy = std::move(copy)] {
    copy();
    --block.unfinished_loads;
    state.bytes -= bytes;
    flip_if_complete(state);
  });
  if (!state.waiting.empty()) release_loads(state);
}

void arrive_after_copies(uint32_t barrier) {
  MemoryBarrier& state = barrier_at(barrier);
  Block& block = *self->block;
  ++block.unfinished_loads;
  state.loads.emplace_back([&state, &block, copy = self->copies.take()] {
    copy();
    --block.unfinished_loads;
    arrive(state);
  });
  if (!state.waiting.empty()) release_loads(state);
}

void open_if_complete(Block& block, NamedBarrier& barrier) {
  if (barrier.arrived == 0 || barrier.arrived < threads_expected(block, barrier)) return;
  barrier.arrived = 0;
  barrier.result = std::exchange(barrier.vote, false);
  ++barrier.phase;
  grid->wake(barrier.waiting);
}

// The whole warp must come. Its lanes then all count within one turn.
bool meet(int id, int threads, bool waits, bool vote) {
  Block& block = *self->block;
  if (id < 0 || id >= std::ssize(block.named_barriers)) fault("there is no named barrier ", id);
  NamedBarrier& barrier = block.named_barriers[id];
  barrier.vote |= vote;
  gather("a named barrier", 0);
  const uint32_t phase = barrier.phase;
  if (barrier.arrived != 0 && barrier.expected != threads) {
    fault("named barrier ", id, " is given ", threads, " threads, and before ", barrier.expected);
  }
  barrier.expected = threads;
  ++barrier.arrived;
  open_if_complete(block, barrier);
  if (!waits || barrier.phase != phase) {
    yield();
  } else {
    barrier.waiting.push_back(self);
    grid->suspend([&] {
      return concat("waiting on named barrier ", id, ", which has ", barrier.arrived, " of ",
                    threads_expected(block, barrier), " threads");
    });
  }
  return barrier.result;
}

// The block is taken to start with as many registers as its threads can have.
void set_registers(int count, bool grows) {
  together("setmaxnreg", 0, [&](auto /*operands_of*/) {
    Block& block = *self->block;
    const int more = count - self->warp->registers;
    if (count % 8 != 0 || count < 24 || count > 256 || (grows ? more < 0 : more > 0)) {
      fault("setmaxnreg cannot ", grows ? "grow" : "shrink", " from ", self->warp->registers,
            " to ", count, " registers");
    }
    while (block.spare_registers < more) {
      block.waiting_for_registers.push_back(self);
      grid->suspend([&] { return concat("waiting for ", more, " more registers"); });
    }
    block.spare_registers -= more;
    self->warp->registers = count;
    grid->wake(block.waiting_for_registers);
  });
}

uint32_t count_and_wrap(uint32_t* counter, uint32_t last) {
  check_global("an atomic", reinterpret_cast<uintptr_t>(counter), sizeof(*counter));
  grid->remember(counter);
  return std::exchange(*counter, *counter >= last ? 0 : *counter + 1);
}

void wait_for_earlier_kernels() { self->follows_earlier_kernels = true; }

}  // namespace emulator
