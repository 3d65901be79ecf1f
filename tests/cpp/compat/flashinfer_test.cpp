#include "fulmen/flashinfer.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "compat/job.hpp"
#include "support.hpp"

namespace fulmen::test {
namespace {

using compat::compact;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr int kHeads = 2;
constexpr int kDim = 64;
constexpr int kQueries = 265;
constexpr int kKeys = 290;

// Two causal requests: 260 queries over 270 keys, which is two tiles, and 5 over 20.
class Fmha : public Fixture {
 protected:
  Fmha() {
    formula.score = [this](const Place& at, double x) {
      const Sequence& own = formula.sequences[at.n];
      return at.j <= at.i + own.keys - own.queries ? x : -kInfinity;
    };
    call.device = has_gpu() ? FULMEN_CUDA : FULMEN_CPU;
    call.qo_segment_offsets = integers({0, 260, kQueries});
    call.kv_segment_offsets = integers({0, 270, kKeys});
    call.q = rows(input(FULMEN_BFLOAT16, formula.q), kQueries, kHeads);
    call.k = rows(input(FULMEN_BFLOAT16, formula.k), kKeys, 1);
    call.v = rows(input(FULMEN_BFLOAT16, formula.v), kKeys, 1);
    call.out = rows(out, kQueries, kHeads);
    call.lse = compact(lse.data(), FULMEN_FLOAT32, {kQueries, kHeads});
  }

  static fulmen_tensor rows(Buffer& buffer, int tokens, int heads) {
    return compact(buffer.data(), FULMEN_BFLOAT16, {tokens, heads, kDim});
  }

  fulmen_tensor integers(const Values& values) {
    return compact(input(FULMEN_INT32, values).data(), FULMEN_INT32, {std::ssize(values)});
  }

  // Returns the four arrays.
  std::array<Values, 4> plan(int workers, int capacity) {
    const std::array fields{&call.work_indptr, &call.qo_tile_indices, &call.head_indices,
                            &call.batch_indices};
    std::array<Buffer*, 4> buffers{};
    for (size_t n = 0; n < 4; ++n) {
      const int count = n == 0 ? workers + 1 : capacity;
      buffers[n] = &output(FULMEN_INT32, count);
      *fields[n] = compact(buffers[n]->data(), FULMEN_INT32, {count});
    }
    EXPECT_EQ(fulmen_fmha_varlen_plan(&call), FULMEN_OK) << fulmen_fmha_last_error();
    return {buffers[0]->values(), buffers[1]->values(), buffers[2]->values(), buffers[3]->values()};
  }

  void list(const Values& starts, const Values& tiles, const Values& heads, const Values& batch) {
    call.work_indptr = integers(starts);
    call.qo_tile_indices = integers(tiles);
    call.head_indices = integers(heads);
    call.batch_indices = integers(batch);
  }

  fulmen_status run(size_t missing_bytes = 0) {
    const fulmen_status status = fulmen_fmha_varlen_workspace_bytes(&call, &call.workspace_bytes);
    if (status != FULMEN_OK) return status;
    call.workspace = output(FULMEN_BOOL, static_cast<int64_t>(call.workspace_bytes)).data();
    call.workspace_bytes -= missing_bytes;
    return fulmen_fmha_varlen(&call);
  }

  // The rows that are not listed must still be NaN.
  void expect_rows(const std::function<bool(size_t token, size_t head)>& is_listed) {
    const Exact exact = formula.solve();
    Values found = out.values();
    Values found_lse = lse.values();
    Values wanted(found.size());
    Values wanted_lse(found_lse.size());
    for (size_t at = 0; at < found.size(); ++at) {
      const size_t row = at / kDim;
      if (is_listed(row / kHeads, row % kHeads)) {
        wanted[at] = exact.out[at] * call.v_scale * call.o_scale;
        wanted_lse[row] = exact.lse(row, -kInfinity) * std::numbers::log2e;
        continue;
      }
      ASSERT_TRUE(std::isnan(std::exchange(found[at], 0))) << "row " << row;
      ASSERT_TRUE(at % kDim != 0 || std::isnan(std::exchange(found_lse[row], 0))) << "row " << row;
    }
    expect_close("out", found, wanted);
    expect_close("lse", found_lse, wanted_lse, 1e-5);
  }

  static bool all(size_t /*token*/, size_t /*head*/) { return true; }
  static bool none(size_t /*token*/, size_t /*head*/) { return false; }

  Formula formula{{{0, 260, 0, 270}, {260, 5, 270, 20}}, kQueries, kKeys, kHeads, 1};
  Buffer& out = output(FULMEN_BFLOAT16, int64_t{kQueries} * kHeads * kDim);
  Buffer& lse = output(FULMEN_FLOAT32, int64_t{kQueries} * kHeads);
  fulmen_fmha_call call{.size = sizeof(fulmen_fmha_call),
                        .num_qo_heads = kHeads,
                        .causal = 1,
                        .sm_scale = 0.5,
                        .q_scale = 0.5,
                        .k_scale = 0.5,
                        .v_scale = 1,
                        .o_scale = 1};
};

// Each head's items cost 270, 14 and 20. Worker 1 is the lighter until it has 304.
TEST_F(Fmha, PlanIsBalancedAndItsRunGivesEveryRow) {
  const auto [starts, tiles, heads, batch] = plan(2, 6);

  EXPECT_THAT(starts, ElementsAre(0, 3, 6));
  EXPECT_THAT(tiles, ElementsAre(1, 0, 0, 0, 0, 1));
  EXPECT_THAT(heads, ElementsAre(0, 1, 1, 0, 0, 1));
  EXPECT_THAT(batch, ElementsAre(0, 0, 1, 0, 1, 0));
  ASSERT_EQ(run(), FULMEN_OK) << fulmen_fmha_last_error();
  expect_rows(all);
}

TEST_F(Fmha, RowsOutsideTheListStayUnwritten) {
  // No worker has the first item, or the last.
  list({1, 2, 2, 3}, {0, 0, 1, 0}, {0, 1, 0, 1}, {0, 1, 0, 0});
  call.v_scale = 3;
  call.o_scale = -0.5;

  ASSERT_EQ(run(), FULMEN_OK) << fulmen_fmha_last_error();
  expect_rows([](size_t token, size_t head) { return token >= 256 && head == token / 260; });
}

TEST_F(Fmha, AListThatDidNotFitStandsForEveryItem) {
  EXPECT_GT(plan(2, 5)[0].back(), 5);
  call.may_overwrite = 1;

  ASSERT_EQ(run(), FULMEN_OK) << fulmen_fmha_last_error();
  expect_rows(all);
}

TEST_F(Fmha, ItemsThatDoNotExistAreReported) {
  list({0, 4}, {1, 0, 0, -1}, {0, 2, 0, 0}, {1, 0, 2, 0});
  Buffer& status = input(FULMEN_INT32, {0});
  if (has_gpu()) {
    call.status = status.integers();
    EXPECT_EQ(run(), FULMEN_OK);
    EXPECT_THAT(status.values(), ElementsAre(FULMEN_FMHA_BAD_LIST));
  } else {
    EXPECT_EQ(run(), FULMEN_INVALID_ARGUMENT);
    EXPECT_THAT(fulmen_fmha_last_error(), HasSubstr("tile 1 of head 0 of request 1"));
  }
  expect_rows(none);
}

TEST_F(Fmha, RefusedCallsWriteNothing) {
  plan(2, 6);
  const fulmen_fmha_call good = call;
  const auto expect_refusal = [&](const char* cause, size_t missing_bytes = 0) {
    EXPECT_EQ(run(missing_bytes), FULMEN_INVALID_ARGUMENT);
    EXPECT_THAT(fulmen_fmha_last_error(), HasSubstr(cause));
    call = good;
  };

  expect_refusal("but the call needs", 1);
  call.head_indices = {};
  expect_refusal("head_indices is absent");
  call.out.layout.shape[0] -= 1;
  expect_refusal("out has shape [264, 2, 64]");
  call.lse.data = nullptr;
  expect_refusal("lse is at");
  call.num_qo_heads = 3;
  expect_refusal("num_qo_heads is 3");
  EXPECT_EQ(fulmen_fmha_varlen(nullptr), FULMEN_INVALID_ARGUMENT);
  expect_rows(none);
}

}  // namespace
}  // namespace fulmen::test
