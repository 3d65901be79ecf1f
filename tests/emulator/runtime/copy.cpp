// TMA and cp.async. A load poisons its destination when it starts, and fills it when it is waited
// for. A store holds its source until it is waited for, and reaches global memory later still.
#include <algorithm>
#include <cstring>

#include "runtime/grid.hpp"
#include "runtime/tensor_map.hpp"

namespace emulator {
namespace {

using Proxy = SharedMemory::Proxy;

// Up to 16 bytes that are adjacent on both sides. Those past `present` are outside the tensor.
struct Piece {
  char* global;
  uint32_t shared;
  uint32_t present;
};
using Pieces = std::vector<Piece>;

Pieces pieces_of_box(const char* what, const void* opaque, const int32_t* at, int rank,
                     uint32_t shared) {
  constexpr uint32_t kRowBytes = 128;
  constexpr int kElementBytes = 2;
  TensorMapFields map;
  std::memcpy(&map, opaque, sizeof(map));
  if (map.mark != map.kMark) fault(what, " is given a tensor map that was never encoded");
  if (map.rank != static_cast<uint32_t>(rank)) {
    fault(what, " gives ", rank, " coordinates to a tensor map of rank ", map.rank);
  }
  if (map.box[0] * kElementBytes != kRowBytes) fault("the emulator knows only boxes 64 wide");
  if (at[0] * kElementBytes % kChunkBytes != 0) fault(what, " starts at column ", at[0]);
  uint32_t rows = 1;
  for (int axis = 1; axis < rank; ++axis) rows *= map.box[axis];
  self->block->shared.check(what, shared, rows * kRowBytes, kRowBytes);

  Pieces pieces;
  for (uint32_t row = 0; row < rows; ++row) {
    uint64_t start = map.data;  // Wraps at 2^64, as the hardware's sum does.
    bool is_inside = true;
    uint32_t rest = row;
    for (int axis = 1; axis < rank; rest /= map.box[axis++]) {
      const auto index = static_cast<uint64_t>(int64_t{at[axis]} + rest % map.box[axis]);
      is_inside &= index < map.extents[axis];
      start += index * map.stride_bytes[axis];
    }
    const auto row_bytes = static_cast<int64_t>(is_inside ? map.extents[0] * kElementBytes : 0);
    for (uint32_t byte = 0; byte < kRowBytes; byte += kChunkBytes) {
      const int64_t offset = int64_t{at[0]} * kElementBytes + byte;
      const uint32_t present =
          offset < 0 ? 0 : std::clamp<int64_t>(row_bytes - offset, 0, kChunkBytes);
      if (present != 0) check_global(what, start + offset, present);
      pieces.push_back({reinterpret_cast<char*>(start + offset),
                        swizzle(shared + row * kRowBytes + byte), present});
    }
  }
  return pieces;
}

void check_run(const char* what, const void* global, uint32_t bytes) {
  const auto start = reinterpret_cast<uintptr_t>(global);
  if ((start | bytes) % kChunkBytes != 0) {
    fault(what, " of ", bytes, " bytes at ", global, " is not aligned to 16");
  }
  check_global(what, start, bytes);
}

Pieces pieces_of_run(const char* what, const void* global, uint32_t shared, uint32_t bytes) {
  check_run(what, global, bytes);
  const auto start = reinterpret_cast<uintptr_t>(global);
  Pieces pieces;
  for (uint32_t byte = 0; byte < bytes; byte += kChunkBytes) {
    pieces.push_back({reinterpret_cast<char*>(start + byte), shared + byte, kChunkBytes});
  }
  return pieces;
}

void fill(char* to, const void* from, uint32_t present) {
  std::memset(to, 0, kChunkBytes);
  if (present != 0) std::memcpy(to, from, present);
}

void start_load(Pieces pieces, uint32_t barrier, Block& block = *self->block) {
  SharedMemory& shared = block.shared;
  for (const Piece& piece : pieces) {
    std::memset(shared.write("a TMA load", piece.shared, kChunkBytes, kChunkBytes, Proxy::kAsync),
                kPoison, kChunkBytes);
  }
  const uint32_t bytes = pieces.size() * kChunkBytes;
  land_on_barrier(block, barrier, bytes, [&shared, pieces = std::move(pieces)] {
    for (const Piece& p : pieces) fill(shared.at(p.shared), p.global, p.present);
  });
}

using Data = std::array<float, kChunkBytes / sizeof(float)>;

void overwrite(const Piece& to, const Data& data) { std::memcpy(to.global, &data, to.present); }

void start_store(const Pieces& pieces, void (*write)(const Piece&, const Data&)) {
  SharedMemory& shared = self->block->shared;
  std::vector<Data> data(pieces.size());
  for (size_t i = 0; i < pieces.size(); ++i) {
    std::memcpy(&data[i], shared.begin_async_read("a TMA store", pieces[i].shared), kChunkBytes);
  }
  ++*self->stores_under_way;
  self->stores.add(
      [&shared, pieces, data = std::move(data), write, count = self->stores_under_way] {
        for (const Piece& piece : pieces) shared.end_async_read(piece.shared);
        grid->later([pieces, data, write, count] {
          for (size_t i = 0; i < pieces.size(); ++i) {
            if (pieces[i].present != 0) write(pieces[i], data[i]);
          }
          --*count;
          grid->wake(grid->watchers(count.get()));
        });
      });
}

}  // namespace

void load_box(uint32_t to, const void* map, const int32_t* at, int rank, uint32_t barrier) {
  start_load(pieces_of_box("a TMA load", map, at, rank, to), barrier);
}

void load_bytes(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier) {
  start_load(pieces_of_run("a TMA load", from, to, bytes), barrier);
}

void load_box_twice(uint32_t to, const void* map, const int32_t* at, int rank, uint32_t barrier) {
  const Pieces pieces = pieces_of_box("a TMA load", map, at, rank, to);
  for (const uint32_t block : {0U, 1U}) start_load(pieces, barrier, block_of_rank(block));
}

void copy_to_block(uint32_t to, uint32_t from, uint32_t bytes, uint32_t barrier, uint32_t rank) {
  constexpr const char* kWhat = "a copy to another block";
  Block& source = *self->block;
  Block& target = block_of_rank(rank);
  if (&target == &source) fault(kWhat, " goes to its own");
  if (bytes % kChunkBytes != 0) fault(kWhat, " has ", bytes, " bytes");
  char* destination = target.shared.write(kWhat, to, bytes, kChunkBytes, Proxy::kAsync);
  std::memset(destination, kPoison, bytes);
  for (uint32_t at = 0; at < bytes; at += kChunkBytes) {
    source.shared.begin_async_read(kWhat, from + at);
  }
  ++source.unfinished_loads;
  land_on_barrier(target, barrier, bytes, [=, &source] {
    std::memcpy(destination, source.shared.at(from), bytes);
    for (uint32_t at = 0; at < bytes; at += kChunkBytes) source.shared.end_async_read(from + at);
    --source.unfinished_loads;
  });
}

void prefetch_box(const void* map, const int32_t* at, int rank) {
  pieces_of_box("a prefetch", map, at, rank, SharedMemory::kFirstAddress);
}

void prefetch_bytes(const void* from, uint32_t bytes) { check_run("a prefetch", from, bytes); }

void store_box(const void* map, const int32_t* at, int rank, uint32_t from) {
  if (*std::min_element(at, at + rank) < 0) fault("a TMA store has a negative coordinate");
  start_store(pieces_of_box("a TMA store", map, at, rank, from), overwrite);
}

void store_bytes(void* to, uint32_t from, uint32_t bytes) {
  start_store(pieces_of_run("a TMA store", to, from, bytes), overwrite);
}

void add_floats(void* to, uint32_t from, uint32_t bytes) {
  start_store(pieces_of_run("a TMA reduction", to, from, bytes),
              [](const Piece& piece, const Data& data) {
                auto* sums = reinterpret_cast<float*>(piece.global);
                for (const float term : data) *sums++ += term;
              });
}

void commit_stores() { self->stores.commit(); }
void wait_until_stores_have_read(int pending) { self->stores.wait(pending); }

void wait_until_stores_have_landed() {
  self->stores.wait(0);
  while (*self->stores_under_way != 0) {
    grid->watchers(self->stores_under_way.get()).push_back(self);
    grid->suspend([] { return "waiting for TMA stores that were never committed"; });
  }
}

void set_count_after_stores(int32_t& count, int32_t value) {
  wait_until_stores_have_landed();
  check_global("a count", reinterpret_cast<uintptr_t>(&count), sizeof(count));
  count = value;
  grid->wake(grid->watchers(&count));
}

void wait_for_count(const int32_t& count, int32_t value) {
  check_global("a count", reinterpret_cast<uintptr_t>(&count), sizeof(count));
  while (count < value) {
    grid->watchers(&count).push_back(self);
    grid->suspend([&] { return concat("waiting for a count of ", count, " to reach ", value); });
  }
}

void start_copy(uint32_t to, const void* from, bool exists) {
  if (exists) check_run("a cp.async", from, kChunkBytes);
  char* chunk =
      self->block->shared.write("a cp.async", to, kChunkBytes, kChunkBytes, Proxy::kGeneric);
  std::memset(chunk, kPoison, kChunkBytes);
  self->copies.add([chunk, to, block = self->block, source = exists ? from : nullptr] {
    fill(chunk, source, source == nullptr ? 0 : kChunkBytes);
    if (self == nullptr) block->shared.land_unseen(to);
  });
}

void commit_copies() { self->copies.commit(); }
void wait_for_copies(int pending) { self->copies.wait(pending); }

}  // namespace emulator
