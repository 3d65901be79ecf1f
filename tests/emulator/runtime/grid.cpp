#include "runtime/grid.hpp"

#include <execinfo.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <stdexcept>

namespace emulator {

Position position;

Grid::Grid(const Launch& launch)
    : launch_(launch),
      random_(launch.seed),
      latency_(16U << random_() % 9),
      unstarted_(launch.blocks / launch.cluster_blocks) {
  grid = this;
  position = {{}, {}, {launch.threads, 1, 1}, {launch.blocks, 1, 1}};
  std::iota(unstarted_.begin(), unstarted_.end(), 0);
  std::ranges::shuffle(unstarted_, random_);
}

Grid::~Grid() {
  for (const auto& [counter, value] : counters_) *counter = value;
  grid = nullptr;
  self = nullptr;
}

void Grid::run() {
  start_clusters();
  while (!events_.empty()) {
    const auto event = events_.extract(events_.begin());
    now_ = event.key();
    event.mapped()();
  }
  if (!blocks_.empty()) throw std::runtime_error(describe_deadlock());
  counters_.clear();
}

void Grid::schedule(uint32_t longest_delay, Action action) {
  events_.emplace(now_ + 1 + random_() % longest_delay, std::move(action));
}

void Grid::later(Action action) { schedule(latency_, std::move(action)); }

void Grid::wake(Warp& warp, uint32_t lanes) {
  if (warp.ready == 0) schedule(warp.slowness, [this, &warp] { take_turn(warp); });
  warp.ready |= lanes;
}

void Grid::wake(std::vector<Thread*>& threads) {
  for (const Thread* thread : threads) wake(*thread->warp, 1U << thread->index % kLanes);
  threads.clear();
}

void Grid::start_clusters() {
  const uint32_t size = launch_.cluster_blocks;
  if (size > launch_.resident_blocks) stop("a cluster does not fit on the device");
  while (!unstarted_.empty() && blocks_.size() + size <= launch_.resident_blocks) {
    const auto cluster = std::make_shared<Cluster>();
    const uint32_t first = unstarted_.back() * size;
    unstarted_.pop_back();
    for (uint32_t rank = 0; rank < size; ++rank) {
      cluster->blocks.push_back(&start_block(first + rank));
      cluster->blocks.back()->cluster = cluster;
    }
  }
}

Block& Grid::start_block(uint32_t number) {
  constexpr int kRegisterFile = 65536;
  Block& block = blocks_.emplace_back(number, launch_.threads, launch_.shared_bytes);
  block.static_shared.assign(entry().static_shared_end - entry().static_shared_begin,
                             static_cast<char>(kPoison));
  for (uint32_t index = 0; index < launch_.threads; ++index) {
    Thread& thread = block.threads[index];
    Warp& warp = block.warps[index / kLanes];
    thread.block = &block;
    thread.warp = &warp;
    thread.index = index;
    thread.follows_earlier_kernels = !launch_.early;
    thread.fiber.start(run_thread);
    if (index % kLanes != 0) continue;
    warp.lanes = &thread;
    warp.registers = std::min(kRegisterFile / static_cast<int>(launch_.threads), 255) / 8 * 8;
    warp.slowness = 1U << random_() % 9;
    wake(warp, ~0U);
  }
  return block;
}

void Grid::run_thread() {
  grid->entry().call(grid->launch_.parameters);
  if (!self->stores.empty()) fault("the thread ends before its TMA stores have been waited for");
  self->has_ended = true;
  if (--self->warp->running == 0) {
    if (!self->warp->products.empty()) fault("the warp ends before its wgmma has been waited for");
    --self->block->running_warps;
    open_if_complete(*self->block, self->block->named_barriers[0]);
  }
  grid->leave();
  __builtin_unreachable();
}

void Grid::end_block(Block& block) {
  if (block.unfinished_loads != 0) fault("block ", block.index, " ends with a TMA load under way");
  entered_ = nullptr;
  block.cluster->blocks[block.index % launch_.cluster_blocks] = nullptr;
  blocks_.remove_if([&](const Block& other) { return &other == &block; });
  start_clusters();
}

void Grid::enter(Block& block) {
  if (entered_ == &block) return;
  char* variables = entry().static_shared_begin;
  if (entered_ != nullptr) {
    std::copy_n(variables, block.static_shared.size(), entered_->static_shared.begin());
  }
  std::ranges::copy(block.static_shared, variables);
  entered_ = &block;
  position.block.x = block.index;
}

// Warps change speed now and then, so that each gets far ahead of the others at some time.
void Grid::take_turn(Warp& warp) {
  Block& block = *warp.lanes->block;
  enter(block);
  const uint32_t dice = random_();
  if (dice % 64 == 0) warp.slowness = 1U << random_() % 9;
  first_lane_ = static_cast<int>(dice / 64 % kLanes);
  turn_ = &warp;
  turn_lanes_ = std::rotr(std::exchange(warp.ready, 0), first_lane_);
  scheduler_.switch_to(next_in_turn().fiber);
  if (!testimony_.empty()) {
    throw std::runtime_error(concat(launch_.kernel.name, ", seed ", launch_.seed, ", block ",
                                    block.index, ", thread ", self->index, ": ", hear()));
  }
  self = nullptr;
  if (block.running_warps == 0) end_block(block);
}

Thread& Grid::next_in_turn() {
  self = &turn_->lanes[(std::countr_zero(turn_lanes_) + first_lane_) % kLanes];
  turn_lanes_ &= turn_lanes_ - 1;
  position.thread.x = self->index;
  return *self;
}

void Grid::leave() {
  Fiber& from = self->fiber;
  from.switch_to(turn_lanes_ == 0 ? scheduler_ : next_in_turn().fiber);
}

void Grid::stop(const std::string& fault) {
  if (self != nullptr) testify(fault);
  throw std::runtime_error(concat(launch_.kernel.name, ", seed ", launch_.seed, ": ", fault));
}

// Only a thread itself can walk its stack. It never runs again.
void Grid::testify(const std::string& words) {
  testimony_ = words;
  calls_.resize(32);
  calls_.resize(backtrace(calls_.data(), static_cast<int>(calls_.size())));
  self->fiber.switch_to(scheduler_);
  __builtin_unreachable();
}

std::string Grid::hear() {
  if (!places_.contains(calls_)) places_[calls_] = launch_.kernel.module->describe(calls_);
  return concat(testimony_, ", at ", places_[calls_]);
}

// All resident clusters are stuck, and mostly in the same way, so one is reported.
std::string Grid::describe_deadlock() {
  is_deadlocked_ = true;
  std::string report = concat(launch_.kernel.name, ", seed ", launch_.seed, ": deadlock");
  const char* link = " in block ";
  for (Block* block : blocks_.front().cluster->blocks) {
    if (block == nullptr) continue;
    report +=
        concat(std::exchange(link, "\nand in block "), block->index, describe_threads(*block));
  }
  return report;
}

std::string Grid::describe_threads(Block& block) {
  std::vector<std::string> states;
  for (Thread& thread : block.threads) {
    self = &thread;
    if (!thread.has_ended) scheduler_.switch_to(thread.fiber);
    states.push_back(thread.has_ended ? "ended" : hear());
  }
  std::string report;
  for (size_t first = 0, last = 0; first < states.size(); first = ++last) {
    while (last + 1 < states.size() && states[last + 1] == states[first]) ++last;
    report += concat("\n  threads ", first, "-", last, ": ", states[first]);
  }
  return report;
}

}  // namespace emulator
