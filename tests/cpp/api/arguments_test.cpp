// The rules that fulmen_plan_run enforces.
#include <gmock/gmock.h>

#include <algorithm>
#include <array>

#include "api/support.hpp"

namespace fulmen::test {
namespace {

using testing::Each;
using testing::FloatEq;
using testing::IsNan;

void expect_refusal(const Ramp& ramp, const std::string& words) {
  EXPECT_THAT([&] { ramp.run(); }, Refuses(words));
  EXPECT_THAT(ramp.out, Each(IsNan())) << "A refused call wrote to out.";
  EXPECT_THAT(ramp.lse, Each(IsNan())) << "A refused call wrote to lse.";
}

class Run : public testing::Test {
 protected:
  Ramp ramp_{forward_problem()};
  Arguments& arguments_ = ramp_.arguments;
};

TEST_F(Run, RefusesANullTensor) {
  arguments_.v = nullptr;
  expect_refusal(ramp_, "v is null, but has shape [2, 7, 2, 16]");
}

TEST_F(Run, RefusesAPointerWithoutALayout) {
  float row_max = 0;
  arguments_.row_max = &row_max;
  expect_refusal(ramp_, "row_max has a pointer, but its layout is absent");
}

TEST_F(Run, RefusesAPointerInsideAnElement) {
  arguments_.k = static_cast<const char*>(arguments_.k) + 2;
  expect_refusal(ramp_, "must be aligned to its 4-byte elements");
}

TEST_F(Run, NeedsNoWiderAlignmentOnTheCpu) {
  const std::vector<float> zeros(ramp_.q.size() + 1);
  arguments_.q = &zeros[1];
  ramp_.run();
  EXPECT_THAT(ramp_.out, Each(FloatEq(4)));
}

TEST_F(Run, RefusesAnOutputOnTopOfAnInput) {
  arguments_.q = arguments_.out;
  expect_refusal(ramp_, "out and q are both at");
}

TEST_F(Run, LetsInputsShareMemory) {
  arguments_.k = arguments_.q;
  ramp_.run();
  EXPECT_THAT(ramp_.out, Each(FloatEq(4)));
}

TEST_F(Run, RefusesATensorInTheWorkspace) {
  ASSERT_GT(ramp_.workspace.size(), 256U);
  arguments_.q = &ramp_.workspace[256];
  expect_refusal(ramp_, "inside the workspace");
}

TEST_F(Run, RefusesFieldsOfTheOtherDevice) {
  int32_t word = 0;
  arguments_.parallel_context = &word;
  expect_refusal(ramp_, "parallel_context is set, but parallel_for is null");
  arguments_.status = &word;
  expect_refusal(ramp_, "status is set, but the problem is on the CPU");
  arguments_.stream = &word;
  expect_refusal(ramp_, "stream is set, but the problem is on the CPU");
}

TEST_F(Run, RefusesAShortOrNullWorkspace) {
  ASSERT_GT(arguments_.workspace_bytes, 0U);
  arguments_.workspace = nullptr;
  expect_refusal(ramp_, "workspace is null");
  --arguments_.workspace_bytes;
  expect_refusal(ramp_, "but the plan needs " + std::to_string(ramp_.workspace.size()));
}

TEST_F(Run, StaysInsideAWorkspaceOfAnyAlignment) {
  constexpr std::byte kPoison{0xff};
  const auto bytes = static_cast<ptrdiff_t>(arguments_.workspace_bytes);
  for (ptrdiff_t offset = 1; offset < 300; offset += 17) {
    std::vector<std::byte> memory(offset + bytes + 512, kPoison);
    std::ranges::fill(ramp_.out, kNan);
    arguments_.workspace = &memory[offset];
    ramp_.run();
    EXPECT_THAT(ramp_.out, Each(FloatEq(4)));
    memory.erase(memory.begin() + offset, memory.begin() + offset + bytes);
    EXPECT_THAT(memory, Each(kPoison));
  }
}

TEST_F(Run, RefusesASeedOrAMapThatItWouldNotUse) {
  arguments_.tile_map_bytes = 16;
  expect_refusal(ramp_, "has_tile_map is 0");
  EXPECT_THAT([&] { ramp_.plan.build_tile_map(arguments_); }, Refuses("has_tile_map = 0"));
  arguments_.seed_offset = 1;
  expect_refusal(ramp_, "seed or seed_offset is set, but the problem has no dropout");
  arguments_.seed_offset = 0;
  arguments_.dropout_first_key = 16;
  expect_refusal(ramp_, "dropout_first_key is set, but the problem draws no dropout");
}

// The mask shows the first three of seven keys.
class MappedRun : public testing::Test {
 protected:
  static Problem with_mask() {
    Problem problem = forward_problem();
    problem.mask = compact(FULMEN_BOOL, {1, 1, 1, 7});
    problem.has_tile_map = 1;
    return problem;
  }

  MappedRun() {
    arguments_.mask = mask_.data();
    arguments_.tile_map = map_.data();
    arguments_.tile_map_bytes = map_.size();
  }

  void expect_both_refused(const std::string& words) const {
    expect_refusal(ramp_, words);
    EXPECT_THAT([&] { ramp_.plan.build_tile_map(arguments_); }, Refuses(words));
    EXPECT_THAT(map_, Each(0));
  }

  std::array<uint8_t, 7> mask_{1, 2, 255};
  Ramp ramp_{with_mask()};
  Arguments& arguments_ = ramp_.arguments;
  std::vector<uint8_t> map_ = std::vector<uint8_t>(ramp_.plan.tile_map_bytes());
};

TEST_F(MappedRun, BuildsItsMapFromTheMasksAlone) {
  Arguments masks;
  masks.mask = mask_.data();
  masks.tile_map = map_.data();
  masks.tile_map_bytes = map_.size();
  ramp_.plan.build_tile_map(masks);
  ramp_.run();
  EXPECT_THAT(ramp_.out, Each(FloatEq(2)));
}

TEST_F(MappedRun, RefusesAShortNullOrMisalignedMap) {
  arguments_.tile_map = &map_.at(8);
  expect_both_refused("must be aligned to 16 bytes");
  arguments_.tile_map = nullptr;
  expect_both_refused("tile_map is null");
  --arguments_.tile_map_bytes;
  expect_both_refused("but the plan needs " + std::to_string(map_.size()));
}

TEST_F(MappedRun, RefusesAMissingMask) {
  arguments_.mask = nullptr;
  expect_both_refused("mask is null");
}

TEST_F(MappedRun, RefusesAMapOnTopOfAnythingElse) {
  arguments_.mask = &map_.at(1);
  expect_both_refused("inside the tile map");
  arguments_.tile_map = &ramp_.workspace.at(256);
  expect_both_refused("overlaps the workspace");
}

// q has 5 tokens and k has 7.
class PackedRun : public testing::Test {
 protected:
  static Problem with_key_lengths() {
    Problem problem = packed_problem();
    problem.k_lengths = compact(FULMEN_INT32, {2});
    return problem;
  }

  PackedRun() {
    ramp_.arguments.q_offsets = q_offsets_.data();
    ramp_.arguments.k_offsets = k_offsets_.data();
    ramp_.arguments.k_lengths = k_lengths_.data();
  }

  std::array<int32_t, 3> q_offsets_{0, 2, 5};
  std::array<int32_t, 3> k_offsets_{0, 3, 7};
  std::array<int32_t, 2> k_lengths_{2, 4};
  Ramp ramp_{with_key_lengths()};
};

TEST_F(PackedRun, AcceptsSequencesThatFillTheTensor) {
  ramp_.run();
  EXPECT_EQ(ramp_.out.front(), 1.5F);
  EXPECT_EQ(ramp_.out.back(), 5.5F);
}

TEST_F(PackedRun, NamesAnOffsetOutsideTheTensor) {
  k_offsets_[2] = 8;
  expect_refusal(ramp_, "k_offsets[2] is 8, but must be from 0 to k's 7 tokens");
  q_offsets_[0] = -1;
  expect_refusal(ramp_, "q_offsets[0] is -1");
}

TEST_F(PackedRun, NamesAnOffsetThatDecreases) {
  q_offsets_ = {0, 4, 3};
  expect_refusal(ramp_, "q_offsets[2] is 3, but must not be less than the 4 before it");
}

TEST_F(PackedRun, NamesASequenceThatOutrunsABias) {
  Problem problem = with_key_lengths();
  problem.bias = compact(kFloat, {1, 1, 3, 3});
  const std::vector<float> bias(9);
  Ramp ramp(problem);
  ramp.arguments.q_offsets = q_offsets_.data();
  ramp.arguments.k_offsets = k_offsets_.data();
  ramp.arguments.k_lengths = k_lengths_.data();
  ramp.arguments.bias = bias.data();
  expect_refusal(
      ramp,
      "sequence 1 has 4 tokens of k, but a mask, bias or result over the scores holds only 3");
  k_lengths_[1] = 3;
  ramp.run();
  EXPECT_FLOAT_EQ(ramp.out.back(), 5);
}

TEST_F(PackedRun, NamesALengthThatDoesNotFit) {
  k_lengths_[1] = 5;
  expect_refusal(ramp_,
                 "k_lengths[1] is 5, but must be from 0 to the 4 tokens between offsets 3 and 7");
  k_lengths_[0] = -1;
  expect_refusal(ramp_, "k_lengths[0] is -1");
}

}  // namespace
}  // namespace fulmen::test
