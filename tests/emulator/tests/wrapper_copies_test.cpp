// The wrappers of kernels/ptx/ that move data to and from shared memory.
#include "hopper/limits.h"
#include "problem/error.hpp"
#include "tests/probe.hpp"

namespace fulmen::gpu_test {
namespace {

using testing::Each;
using testing::ElementsAre;

TEST(Wrappers, CopiesLandGroupByGroupOrWriteZeros) {
  const Words got = Probe{R"(
    start_copy(address + 16 * t, data + 4 * (31 - t), true);
    commit_copies();
    start_copy(address + 512 + 16 * t, t % 2 == 0 ? data + 4 * t : nullptr, t % 2 == 0);
    commit_copies();
    wait_for_copies<1>();
    data[128 + t] = words[4 * t + 1];
    wait_for_copies<0>();
    data[160 + t] = words[128 + 4 * t + 3];)"}
                        .run(tabulate(192, [](int i) { return i; }));

  EXPECT_EQ(slice(got, 128, 32), tabulate(32, [](int t) { return 4 * (31 - t) + 1; }));
  EXPECT_EQ(slice(got, 160, 32), tabulate(32, [](int t) { return t % 2 == 0 ? 4 * t + 3 : 0; }));
}

TEST(Wrappers, CopiesArriveAtABarrierOnceTheyHaveLanded) {
  const Words got = Probe{R"(
    if (t == 5) start_copy(address, data + 32, true), arrive_after_copies(barriers[0]);
    wait(barriers[0], 0);
    data[t] = words[t % 4];)"}
                        .run(tabulate(36, [](int i) { return i; }));

  EXPECT_EQ(slice(got, 0, 32), tabulate(32, [](int t) { return 32 + t % 4; }));
}

TEST(Wrappers, BulkCopiesLoadAndAdd) {
  const Words got = Probe{R"(
    if (elect()) {
      prefetch_bytes(data, 256);
      arrive_expecting(barriers[0], 256);
      load_bytes(words, data, 256, barriers[0]);
      wait(barriers[0], 0);
      add_floats(data + 64, words, 256);
      commit_stores();
      add_floats(data + 64, words + 32, 128);
      commit_stores();
      wait_until_stores_have_read<0>();
    })"}
                        .run(tabulate(128, [](int i) { return bits_of(float(i)); }));

  EXPECT_EQ(slice(got, 64, 64),
            tabulate(64, [](int i) { return bits_of(float(64 + 2 * i + (i < 32 ? 32 + i : 0))); }));
}

// Block 0 stores, and the others add in turn. A sum that came before the store would be lost.
TEST(Wrappers, ACountOrdersTheStoresOfBlocks) {
  const Words got = Probe{.body = R"(
    int32_t& count = reinterpret_cast<int32_t&>(data[32]);
    words[t] = pack<Element::kBfloat16>(0.0F, 1.0F + blockIdx.x);
    publish_to_async_proxy();
    wait_for_count(count, blockIdx.x);
    sync_warp();
    if (!elect()) return;
    blockIdx.x == 0 ? store_bytes(data, words, 128) : add_floats(data, words, 128);
    commit_stores();
    raise_count_after_stores(count);)",
                          .blocks = 3}
                        .run(tabulate(33, [](int i) { return i < 32 ? kPoison : 0; }));

  EXPECT_THAT(slice(got, 0, 32), Each(bits_of(6)));
  EXPECT_EQ(got[32], 3);
}

TEST(Wrappers, ARaisedCountFollowsTheSumsOfBlocks) {
  const Words got = Probe{.body = R"(
    int32_t& count = reinterpret_cast<int32_t&>(data[32]);
    words[t] = pack<Element::kBfloat16>(0.0F, 1.0F + blockIdx.x);
    publish_to_async_proxy();
    sync_warp();
    if (elect()) {
      add_floats(data, words, 128);
      commit_stores();
      raise_count_after_stores(count);
    }
    wait_for_count(count, 3);
    data[33] = data[31];)",
                          .blocks = 3}
                        .run(Words(34));

  EXPECT_THAT(slice(got, 32, 2), ElementsAre(3, bits_of(6)));
}

// Each block sends its number to its twin, and the two meet at the second barrier in between.
TEST(Wrappers, BlocksOfAClusterCopyAndArriveAcross) {
  const Words got = Probe{.body = R"(
    const uint32_t twin = blockIdx.x % 2 ^ 1;
    sync_cluster();
    words[t] = 100 * blockIdx.x + t;
    publish_to_async_proxy();
    sync_warp();
    arrive_in_block(barriers[1], twin, t == 7);
    wait(barriers[1], 0);
    if (elect()) {
      copy_to_block(words + 32, words, 128, barriers[0], twin);
      arrive_expecting(barriers[0], 128);
    }
    wait(barriers[0], 0);
    data[32 * blockIdx.x + t] = words[32 + t];
    sync_cluster();)",
                          .blocks = 8,
                          .cluster_blocks = 2}
                        .run(Words(256));

  EXPECT_EQ(got, tabulate(256, [](int i) { return 100 * (i / 32 ^ 1) + i % 32; }));
}

// The manual leaves this open. A GPU does it, and descriptors must allow for it.
TEST(Wrappers, ASharedAddressHoldsItsBlocksRank) {
  const Probe probe{.body = "data[blockIdx.x] = address >> 24;", .blocks = 4, .cluster_blocks = 2};

  EXPECT_THAT(probe.run(Words(4)), ElementsAre(0, 1, 0, 1));
}

// Boxes are 16 rows of 64 elements. Their tensors lie in the first 8192 elements, and have 40
// columns in rows 48 apart. Each element holds its own index plus 1.
constexpr int kTensorElements = 8192;
constexpr int kBoxElements = 16 * 64;

struct Box {
  gpu::TensorMapShape map;
  std::string coordinates;
  int first_element;  // Of the box's row 0.
  int first_row;      // Those that lie inside.
  int end_row;

  // The index of the element that is at this place of shared memory, or -1 if it is clipped.
  int element_at(int place) const {
    const int row = place / 64;
    const int column = (place % 64 / 8 ^ row % 8) * 8 + place % 8;
    return row >= first_row && row < end_row && column < 40 ? first_element + 48 * row + column
                                                            : -1;
  }
};

// Two batch entries of two heads of 20 tokens.
Box dense_box(int token) {
  return {{nullptr, 4, {40, 20, 2, 2}, {96, 1920, 3840}, {64, 16, 1, 1}},
          concat("Coordinates<4>{{0, ", token, ", 1, 1}}"),
          2880 + 48 * token,
          -token,
          20 - token};
}

// Head 1 of the sequence of 21 tokens from token 30 on, from its token 16 on.
Box packed_box() {
  constexpr uint64_t kRows = hopper::kPackedRows;
  return {{nullptr,
           5,
           {40, kRows, 2, kRows + 1, kRows + 1},
           {96, 8000, 96, hopper::kPackedWrapBytes - 96},
           {64, 16, 1, 1, 1}},
          concat("Coordinates<5>{{0, ", kRows - 21 + 16, ", 1, 51, ", kRows, "}}"),
          4000 + 48 * 46,
          0,
          5};
}

TEST(Wrappers, BoxesLoadSwizzledWithZerosOutside) {
  for (const Box& box : {dense_box(9), dense_box(-3), packed_box()}) {
    const Words got =
        Probe{.body = concat("const auto at = ", box.coordinates, R"(;
      if (elect()) arrive_expecting(barriers[0], 2048), load_box(words, map, at, barriers[0]);
      wait(barriers[0], 0);
      for (int i = t; i < 512; i += 32) data[4096 + i] = words[i];)"),
              .map = box.map}
            .run(tabulate_halves(kTensorElements + kBoxElements, [](int i) { return i + 1; }));

    EXPECT_EQ(slice(got, 4096, 512),
              tabulate_halves(kBoxElements, [&](int place) { return box.element_at(place) + 1; }))
        << box.coordinates;
  }
}

TEST(Wrappers, ABoxLandsInBothBlocksOfACluster) {
  for (const Box& box : {dense_box(9), packed_box()}) {
    const Words got =
        Probe{.body = concat("const auto at = ", box.coordinates, R"(;
      sync_cluster();
      if (t == 0) arrive_expecting(barriers[0], 2048);
      if (t == 0 && blockIdx.x == 1) load_box_twice(words, map, at, barriers[0]);
      wait(barriers[0], 0);
      for (int i = t; i < 512; i += 32) data[4096 + 512 * blockIdx.x + i] = words[i];
      sync_cluster();)"),
              .blocks = 2,
              .map = box.map,
              .cluster_blocks = 2}
            .run(tabulate_halves(kTensorElements + 2 * kBoxElements, [](int i) { return i + 1; }));

    const auto want = [&](int place) { return box.element_at(place % kBoxElements) + 1; };
    EXPECT_EQ(slice(got, 4096, 1024), tabulate_halves(2 * kBoxElements, want)) << box.coordinates;
  }
}

TEST(Wrappers, BoxesAreStoredUnswizzledAndClipped) {
  for (const Box& box : {dense_box(9), packed_box()}) {
    const Words got = Probe{.body = concat("const auto at = ", box.coordinates, R"(;
      for (int i = t; i < 512; i += 32) words[i] = (2 * i + 1) | (2 * i + 2) << 16;
      publish_to_async_proxy();
      sync_warp();
      if (elect()) store_box(map, at, words), commit_stores();
      wait_until_stores_have_read<0>();)"),
                            .map = box.map}
                          .run(Words(kTensorElements / 2));

    std::vector<int> want(kTensorElements);
    for (int place = 0; place < kBoxElements; ++place) {
      if (box.element_at(place) >= 0) want.at(box.element_at(place)) = place + 1;
    }
    EXPECT_EQ(got, tabulate_halves(kTensorElements, [&](int i) { return want[i]; }))
        << box.coordinates;
  }
}

// The rows are named in reverse, so row r of matrix m is at element 8 (31 - 8 m - r).
TEST(Wrappers, MatricesMoveBetweenSharedMemoryAndFragments) {
  const Words got = Probe{R"(
    uint32_t x[4];
    for (int i = 0; i < 4; ++i) words[4 * t + i] = data[4 * t + i];
    sync_warp();
    load_matrices<true>(x, address + 16 * (31 - t));
    for (int i = 0; i < 4; ++i) data[128 + 32 * i + t] = x[i];
    load_matrices<false>(x, address + 16 * (31 - t));
    for (int i = 0; i < 4; ++i) data[256 + 32 * i + t] = x[i];
    store_matrices(address + 512 + 16 * t, x);
    sync_warp();
    for (int i = 0; i < 4; ++i) data[384 + 4 * t + i] = words[128 + 4 * t + i];)"}
                        .run(tabulate_halves(1024, [](int i) { return i; }));

  const auto element = [](int matrix, int row, int column) {
    return 8 * (31 - 8 * matrix - row) + column;
  };
  const Words plain =
      tabulate_halves(256, [&](int i) { return element(i / 64, i / 8 % 8, i % 8); });
  EXPECT_EQ(slice(got, 128, 128),
            tabulate_halves(256, [&](int i) { return element(i / 64, i % 8, i / 8 % 8); }));
  EXPECT_EQ(slice(got, 256, 128), plain);
  EXPECT_EQ(slice(got, 384, 128), plain);
}

}  // namespace
}  // namespace fulmen::gpu_test
