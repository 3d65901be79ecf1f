// The rules that fulmen_plan_create enforces on masks, terms, dropout, tails and 8-bit inputs.
#include <gmock/gmock.h>

#include "api/support.hpp"

namespace fulmen::test {
namespace {

using P = fulmen_problem;
using Layout = fulmen_layout fulmen_problem::*;

constexpr fulmen_dtype kInt = FULMEN_INT32;

// Both passes have 2 batch entries, 4 heads on 2, 5 queries and 7 keys.
auto forward_with(Layout field, const fulmen_layout& layout) {
  return planning(forward_problem(), field, layout);
}

TEST(Features, TensorsOverTheScoresBroadcastAlongAnyAxis) {
  Problem problem = forward_problem();
  problem.dropout = 0.5;
  for (const auto& [field, dtype] : {std::pair{&P::mask, FULMEN_BIT},
                                     {&P::dropout_mask, FULMEN_BOOL},
                                     {&P::bias, FULMEN_FLOAT16},
                                     {&P::bias2, FULMEN_BFLOAT16},
                                     {&P::weights, kFloat}}) {
    for (int axis = 0; axis < 4; ++axis) {
      fulmen_layout layout = compact(dtype, {2, 4, 5, 7});
      layout.shape[axis] = 1;
      EXPECT_NO_THROW(planning(problem, field, layout)());
      layout.shape[axis] = 0;
      EXPECT_THAT(planning(problem, field, layout),
                  Refuses("axis " + std::to_string(axis) + " must have extent 1 or"));
    }
  }
}

TEST(Features, PackedScoresGoBySequence) {
  const Problem packed = packed_problem();
  EXPECT_NO_THROW(planning(packed, &P::bias, compact(kFloat, {2, 1, 3, 99}))());
  EXPECT_THAT(planning(packed, &P::bias, compact(kFloat, {3, 1, 3, 4})),
              Refuses("extent 1 or 2, the number of sequences"));
  EXPECT_THAT(planning(packed, &P::bias, compact(kFloat, {1, 1, 0, 4})),
              Refuses("at least one query and one key"));
  EXPECT_THAT(planning(packed, &P::bias, compact(kFloat, {1, 1, 1, 1'000'000'001})),
              Refuses("limited to 1000000000", FULMEN_UNSUPPORTED));
}

TEST(Features, TypesAreChecked) {
  EXPECT_THAT(forward_with(&P::mask, compact(kFloat, {1, 1, 1, 1})),
              Refuses("mask is float32, but must be bool or bit"));
  EXPECT_THAT(forward_with(&P::bias2, compact(FULMEN_FLOAT8_E4M3, {1, 1, 1, 1})),
              Refuses("bias2 is float8_e4m3, but must be float16, bfloat16 or float32"));
  EXPECT_THAT(forward_with(&P::weights, compact(kInt, {1, 1, 1, 1})), Refuses("weights is int32"));
  EXPECT_THAT(forward_with(&P::sinks, compact(FULMEN_FLOAT16, {4})), Refuses("sinks is float16"));
  EXPECT_THAT(forward_with(&P::alibi_slopes, compact(FULMEN_BFLOAT16, {1, 4})),
              Refuses("alibi_slopes is bfloat16"));
  EXPECT_THAT(forward_with(&P::hidden_queries, compact(FULMEN_INT64, {1, 1, 7, 2})),
              Refuses("hidden_queries is int64"));
}

TEST(Features, HiddenQueriesGroupTheirHeads) {
  EXPECT_NO_THROW(forward_with(&P::hidden_queries, compact(kInt, {2, 2, 7, 4}))());
  EXPECT_THAT(forward_with(&P::hidden_queries, compact(kInt, {2, 3, 7, 4})),
              Refuses("3 heads, which does not divide q's 4"));
  EXPECT_THAT(forward_with(&P::hidden_queries, compact(kInt, {2, 2, 5, 4})),
              Refuses("extent 1 or 7, the number of keys"));
  // Every number divides 0, but this one does not fit the back ends' 32 bits.
  EXPECT_THAT(planning(forward_problem({.heads = 0}), &P::hidden_queries,
                       compact(kInt, {1, int64_t{1} << 32, 1, 2})),
              Refuses("4294967296 heads"));
}

TEST(Features, BlocksCoverTheScores) {
  Problem problem = forward_problem();
  EXPECT_THAT(planning(problem, &P::block_keys, 32), Refuses("but block_keys needs it"));
  problem.blocks = compact(kInt, {1, 4, 3, 1});
  EXPECT_THAT(planning(problem), Refuses("block_queries is 0"));
  problem.block_queries = 2;
  EXPECT_THAT(planning(problem, &P::block_keys, 3),
              Refuses("7 keys in blocks of 3 need an extent of 3 on axis 3"));
  problem.block_bits = compact(kInt, {9, 2, 2});
  EXPECT_THAT(planning(problem, &P::block_keys, 48), Refuses("must be a multiple of 32"));
  EXPECT_THAT(planning(problem, &P::block_keys, 32), Refuses("must have shape [9, 2, 1]"));
  EXPECT_NO_THROW(planning(problem, &P::block_keys, 64)());
}

TEST(Features, OnlyMasksBeyondOneRangeNeedAMap) {
  Problem problem = forward_problem();
  problem.key_ranges = compact(kInt, {2, 1, 5, 2});
  EXPECT_EQ(Plan(problem).tile_map_bytes(), 0U);
  problem.key_ranges = compact(kInt, {2, 1, 5, 4});
  EXPECT_GT(Plan(problem).tile_map_bytes(), 0U);
}

TEST(Features, NumbersHaveTheirRanges) {
  Problem problem = forward_problem();
  problem.bias = compact(kFloat, {1, 1, 1, 1});
  problem.relative_bias = compact(kFloat, {1, 1, 3});
  EXPECT_THAT(planning(problem, &P::softcap, -1), Refuses("softcap is -1"));
  EXPECT_THAT(planning(problem, &P::bias_scale, kNan), Refuses("bias_scale is nan"));
  EXPECT_THAT(planning(problem, &P::dropout, 1.5), Refuses("dropout is 1.5, but must be from 0"));
  EXPECT_THAT(planning(problem, &P::alibi, 2), Refuses("alibi is 2"));
  EXPECT_THAT(planning(problem, &P::origin, {3, 0}), Refuses("origin.anchor is 3"));
  EXPECT_THAT(planning(problem, &P::origin, {0, -1'000'000'001}), Refuses("origin.distance is -1"));
  EXPECT_THAT(planning(problem, &P::relative_center, 1'000'000'001), Refuses("relative_center is"));
  EXPECT_THAT(planning(problem, &P::relative_bias, compact(kFloat, {1, 1, 0})),
              Refuses("from 1 to 2000000000 distances"));
  EXPECT_THAT(planning(problem, &P::position_offsets, compact(kInt, {1})),
              Refuses("must have shape [2]"));
  EXPECT_THAT(planning(problem, &P::sinks, compact(kFloat, {2})), Refuses("must have shape [4]"));
}

TEST(Features, FieldsThatWouldHaveNoEffectAreRefused) {
  const Problem problem = forward_problem();
  EXPECT_THAT(planning(problem, &P::bias2_scale, 2),
              Refuses("bias2_scale is 2, but bias2 is absent"));
  EXPECT_THAT(planning(problem, &P::alibi, FULMEN_ALIBI_SQRT), Refuses("alibi_slopes is absent"));
  EXPECT_THAT(planning(problem, &P::relative_center, 1), Refuses("relative_bias is absent"));
  EXPECT_THAT(planning(problem, &P::origin, {FULMEN_TOP_LEFT, 0}), Refuses("neither alibi_slopes"));
  EXPECT_THAT(planning(problem, &P::position_offsets, compact(kInt, {2})), Refuses("neither"));
  EXPECT_THAT(planning(problem, &P::dropout_seed, compact(FULMEN_INT64, {2})),
              Refuses("dropout_seed is present, but dropout is 0"));
  EXPECT_THAT(planning(problem, &P::v_scale_block, 4), Refuses("v_scales is absent"));
  EXPECT_THAT(planning(problem, &P::q_scales, compact(kFloat, {1, 1, 1})),
              Refuses("Only 8-bit tensors have scales"));
  EXPECT_THAT(planning(backward_problem(), &P::weights, compact(kFloat, {1, 1, 1, 1})),
              Refuses("weights belongs to the forward pass"));
}

TEST(Features, DropoutHasOneSource) {
  Problem problem = forward_problem();
  problem.dropout = 1;
  EXPECT_THAT(planning(problem, &P::dropout_seed, compact(FULMEN_INT64, {1})),
              Refuses("a seed and an offset"));
  problem.dropout_seed = compact(FULMEN_INT64, {2});
  EXPECT_THAT(planning(problem, &P::dropout_mask, compact(FULMEN_BIT, {1, 1, 5, 7})),
              Refuses("both present"));
}

TEST(Features, AGradientNeedsItsInputAndHasItsShape) {
  const fulmen_layout bias = compact(kFloat, {1, 4, 5, 7});
  for (const auto& [gradient, input, layout] :
       {std::tuple{&P::dbias, &P::bias, bias},
        {&P::dbias2, &P::bias2, bias},
        {&P::drelative_bias, &P::relative_bias, compact(kFloat, {2, 1, 9})},
        {&P::dsinks, &P::sinks, compact(kFloat, {4})}}) {
    Problem problem = backward_problem();
    EXPECT_THAT(planning(problem, gradient, layout), Refuses(" is absent, but d"));
    EXPECT_THAT(forward_with(gradient, layout), Refuses("belongs to the backward pass"));
    problem.*input = problem.*gradient = layout;
    EXPECT_NO_THROW(planning(problem)());
    (problem.*gradient).strides[layout.rank - 1] = 0;
    EXPECT_THAT(planning(problem), Refuses("must not overlap"));
    (problem.*gradient).shape[layout.rank - 1] = 1;
    EXPECT_THAT(planning(problem), Refuses("that of the tensor whose gradient it is"));
  }
}

TEST(Features, TailsComeTogetherAndCountTowardsTheHeadDim) {
  const auto with_tails = [](int64_t dim) {
    Problem problem = backward_problem();
    problem.q_tail = problem.dq_tail = compact(kFloat, {2, 5, 4, dim});
    problem.k_tail = problem.dk_tail = compact(kFloat, {2, 7, 2, dim});
    return problem;
  };
  EXPECT_NO_THROW(planning(with_tails(1016))());
  EXPECT_THAT(planning(with_tails(1017)), Refuses("together at most 1024", FULMEN_UNSUPPORTED));
  EXPECT_THAT(planning(with_tails(0)), Refuses("each must have at least 1"));
  for (const Layout field : {&P::q_tail, &P::k_tail, &P::dq_tail, &P::dk_tail}) {
    Problem problem = with_tails(4);
    EXPECT_THAT(planning(problem, field, {}), Refuses("_tail is absent"));
    --(problem.*field).shape[1];
    EXPECT_THAT(planning(problem), Refuses("that of the part before it"));
    (problem.*field).dtype = FULMEN_FLOAT16;
    EXPECT_THAT(planning(problem), Refuses("as the part before it is"));
  }
}

TEST(Features, ResultsMayBeWiderThanTheInputs) {
  Problem problem = backward_problem({.dtype = FULMEN_FLOAT16});
  problem.out.dtype = problem.dq.dtype = problem.dk.dtype = kFloat;
  EXPECT_THAT(planning(problem), Refuses("dv is float16, but must be float32, as dq is"));
  problem.dv.dtype = kFloat;
  EXPECT_NO_THROW(planning(problem)());
  EXPECT_THAT(planning(problem, &P::dout, problem.out), Refuses("dout is float32"));
  problem.out.dtype = FULMEN_BFLOAT16;
  EXPECT_THAT(planning(problem), Refuses("must be float16, as q is, or float32"));
}

TEST(Features, EightBitInputsHaveScalesForBlocksOfTokens) {
  Problem problem = forward_problem({.dtype = FULMEN_HIFLOAT8});
  EXPECT_THAT(planning(problem), Refuses("out is hifloat8, but must be float16"));
  problem.out.dtype = FULMEN_FLOAT16;
  EXPECT_THAT(planning(problem, &P::k_scales, compact(kFloat, {1, 4, 1})),
              Refuses("extent 1 or 2"));
  problem.k_scales = compact(kFloat, {2, 2, 3});
  EXPECT_NO_THROW(planning(problem, &P::k_scale_block, 3)());
  EXPECT_THAT(planning(problem), Refuses("7 tokens with a block size of 0 need 1"));
  EXPECT_THAT(planning(problem, &P::k_scale_block, 4), Refuses("a block size of 4 need 2"));
  EXPECT_THAT(planning(problem, &P::k_scale_block, -3), Refuses("which is negative"));
}

}  // namespace
}  // namespace fulmen::test
