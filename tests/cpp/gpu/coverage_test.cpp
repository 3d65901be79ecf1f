// What the conformance suite's run on an H100 covers. Plans only, against the stand-in driver.
#include <map>
#include <set>

#include "conformance/generator.hpp"
#include "fulmen/fulmen.h"
#include "gpu/hopper/plan.hpp"
#include "gpu/portable/plan.hpp"
#include "gpu/support.hpp"
#include "stand_in/driver.hpp"

namespace fulmen::conformance {
namespace {

constexpr int kMultiprocessors = 132;

std::vector<Case> gpu_cases(Backend backend) {
  std::vector<Case> cases(default_problems(backend));
  for (int n = 0; n < std::ssize(cases); ++n) {
    cases[n] = draw_case(backend, Sizes::kGpu, n % count_variants(backend), n);
  }
  std::erase_if(cases, [](const Case& c) { return !c.has_work(); });
  return cases;
}

// Any value of one may go with any value of another.
std::map<std::string, int64_t> features_of(const Case& c) {
  return {{"dtype", c.dtype},
          {"dims", (std::max(c.qk_dim, c.v_dim) > 64) + (std::max(c.qk_dim, c.v_dim) > 128)},
          {"unequal dims", c.qk_dim != c.v_dim},
          {"odd dims", c.qk_dim % 8 != 0},
          {"grouped", c.heads != c.kv_heads},
          {"packing", c.q_offsets.empty() ? c.batch > 1 : 2 + !c.k_lengths.empty()},
          {"left", c.left.anchor},
          {"right", c.right.anchor},
          {"ranges", !c.ranges.empty() + c.ranges_by_query},
          {"scale", c.scale.value_or(1) <= 0},
          {"statistics", c.score_shift ? 2 : c.from_lse},
          {"saved", static_cast<int>(c.saved)},
          {"dlse", c.has_dlse},
          {"deterministic", c.deterministic},
          {"storage", c.mixed_storage},
          {"broadcast", c.broadcast}};
}

class Coverage : public testing::TestWithParam<Backend> {
 protected:
  bool is_hopper() const { return GetParam() == Backend::kHopper; }

  // How many problems each kernel gets, and how many of those have more tiles than there are SMs.
  std::map<std::string, std::array<int, 2>> count_kernels() const {
    const test::ScopedVariable family("FULMEN_GPU_KERNELS", is_hopper() ? "hopper" : "portable");
    std::map<std::string, std::array<int, 2>> counts;
    for (const Case& c : gpu_cases(GetParam())) {
      for (const fulmen_pass pass : {FULMEN_FORWARD, FULMEN_BACKWARD}) {
        if (pass == FULMEN_BACKWARD && !c.has_backward()) continue;
        fulmen_plan* plan = nullptr;
        const fulmen_problem problem = structure_of(c, pass);
        fulmen_plan_info info{.size = sizeof info};
        EXPECT_EQ(fulmen_plan_create(&problem, &plan), FULMEN_OK) << fulmen_last_error();
        if (fulmen_plan_describe(plan, &info) != FULMEN_OK) continue;
        const int tiles = pass == FULMEN_FORWARD ? c.heads * ((c.queries - 1) / info.query_tile + 1)
                                                 : c.kv_heads * ((c.keys - 1) / info.key_tile + 1);
        ++counts[info.kernel][0];
        counts[info.kernel][1] += c.batch * tiles > kMultiprocessors ? 1 : 0;
        fulmen_plan_destroy(plan);
      }
    }
    return counts;
  }

 private:
  // The problem on compact layouts, without the tensors' memory, which would take long to fill.
  fulmen_problem structure_of(const Case& c, fulmen_pass pass) const {
    Case empty = c;
    empty.queries = empty.keys = 0;
    empty.ranges.resize(std::min<size_t>(c.ranges.size(), 2));
    empty.ranges_by_batch = empty.ranges_by_query = empty.mixed_storage = empty.broadcast = false;
    empty.deterministic = c.deterministic && is_hopper();
    fulmen_problem p = Attention(empty).problem(pass);
    p.device = FULMEN_CUDA;
    const auto stretch = [](fulmen_layout* layout, int axis, int tokens) {
      layout->shape[axis] = tokens;
      int64_t stride = 1;
      for (int i = layout->rank - 1; i >= 0; --i) {
        layout->strides[i] = stride;
        stride *= layout->shape[i];
      }
    };
    for (fulmen_layout* x : {&p.q, &p.out, &p.dout, &p.dq}) stretch(x, 1, c.queries);
    for (fulmen_layout* x : {&p.k, &p.v, &p.dk, &p.dv}) stretch(x, 1, c.keys);
    for (fulmen_layout* x : {&p.lse, &p.row_max, &p.row_sum, &p.dlse}) stretch(x, 2, c.queries);
    return p;
  }
};

TEST_P(Coverage, EveryPairOfFeaturesMeets) {
  using Value = std::pair<std::string, int64_t>;
  std::set<Value> values;
  std::set<std::pair<Value, Value>> pairs;
  for (const Case& c : gpu_cases(GetParam())) {
    const auto features = features_of(c);
    values.insert(features.begin(), features.end());
    for (const auto& a : features) {
      for (const auto& b : features) pairs.emplace(a, b);
    }
  }
  std::map<std::string, int> choices;
  for (const Value& a : values) {
    ++choices[a.first];
    for (const Value& b : values) {
      EXPECT_TRUE(a.first >= b.first || pairs.contains({a, b}))
          << a.first << " " << a.second << " never meets " << b.first << " " << b.second;
    }
  }
  EXPECT_THAT(choices, testing::Each(testing::Pair(testing::_, testing::Gt(1))));
}

TEST_P(Coverage, EveryKernelGetsSeveralProblemsAndManyFillTheGpu) {
  std::vector<gpu::Program> programs;
  if (is_hopper()) {
    programs = hopper::all_programs();
  } else {
    for (const auto& sized : portable::all_programs({0, "", 9, 0, 1, stand_in::kSharedBytes})) {
      programs.push_back(sized.program);
    }
  }
  auto counts = count_kernels();
  size_t filling = 0;
  for (const gpu::Program& program : programs) {
    if (program.name == "utility") continue;
    EXPECT_GE(counts[program.name][0], 3) << program.name;
    filling += counts[program.name][1] > 0 ? 1 : 0;
  }
  EXPECT_GT(filling, programs.size() * 2 / 3);
  EXPECT_THAT(stand_in_state()->launches, testing::IsEmpty());
}

INSTANTIATE_TEST_SUITE_P(Conformance, Coverage,
                         testing::Values(Backend::kHopper, Backend::kPortable),
                         [](const auto& test) {
                           return test.param == Backend::kHopper ? "Hopper" : "Portable";
                         });

}  // namespace
}  // namespace fulmen::conformance
