#include "attention.hpp"

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <random>
#include <stdexcept>
#include <utility>

namespace fulmen::cpu_test {
namespace {

using PlanPointer = std::unique_ptr<fulmen_plan, decltype(&fulmen_plan_destroy)>;

void check(fulmen_status status) {
  if (status != FULMEN_OK) throw std::runtime_error(fulmen_last_error());
}

PlanPointer make_plan(const fulmen_problem& problem) {
  fulmen_plan* plan = nullptr;
  check(fulmen_plan_create(&problem, &plan));
  return {plan, fulmen_plan_destroy};
}

fulmen_layout layout_of(const std::vector<int32_t>& list) {
  if (list.empty()) return {};
  return {FULMEN_INT32, 1, 0, {std::ssize(list)}, {1}};
}

const int32_t* data_of(const std::vector<int32_t>& list) {
  return list.empty() ? nullptr : list.data();
}

// Asks the compiler, so that a set which the library fails to offer is a failure and not a skip.
std::vector<std::string> instruction_sets() {
  std::vector<std::string> sets{"plain"};
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.emplace_back("avx2");
  if (__builtin_cpu_supports("avx512vl")) sets.emplace_back("avx512");
#elif defined(__aarch64__)
  sets.emplace_back("neon");
#endif
  return sets;
}

}  // namespace

std::ostream& operator<<(std::ostream& text, const Case& c) {
  using testing::PrintToString;
  return text << "seed " << c.seed << ", dtype " << c.dtype << ", batch " << c.batch << ", "
              << c.queries << " x " << c.keys << ", heads " << c.heads << "/" << c.kv_heads
              << ", dims " << c.qk_dim << "/" << c.v_dim << ", left " << c.left.anchor << ":"
              << c.left.distance << ", right " << c.right.anchor << ":" << c.right.distance
              << ", scale " << PrintToString(c.scale) << ", offsets " << PrintToString(c.q_offsets)
              << PrintToString(c.k_offsets) << ", " << c.ranges.size() / 2 << " ranges, from_lse "
              << c.from_lse;
}

Attention::Attention(Case description) : c(std::move(description)) {
  std::mt19937 random(c.seed);
  const auto blank = [&](fulmen_dtype dtype, Index shape) {
    return Array(dtype, shape, static_cast<Storage>(c.mixed_storage ? random() % kStorages : 0));
  };
  const auto noise = [&](fulmen_dtype dtype, Index shape) {
    Array array = blank(dtype, shape);
    array.fill([&](Index /*index*/) { return static_cast<int32_t>(random()) * 0x1p-30; });
    return array;
  };
  const Index statistics{c.batch, c.heads, c.queries, 1};
  q = noise(c.dtype, {c.batch, c.queries, c.heads, c.qk_dim});
  k = noise(c.dtype, {c.batch, c.keys, c.kv_heads, c.qk_dim});
  v = noise(c.dtype, {c.batch, c.keys, c.kv_heads, c.v_dim});
  dout = noise(c.dtype, {c.batch, c.queries, c.heads, c.v_dim});
  dlse = noise(FULMEN_FLOAT32, statistics);
  out = blank(c.dtype, dout.shape());
  lse = blank(FULMEN_FLOAT32, statistics);
  row_max = blank(FULMEN_FLOAT32, statistics);
  row_sum = blank(FULMEN_FLOAT32, statistics);
  dq = blank(c.dtype, q.shape());
  dk = blank(c.dtype, k.shape());
  dv = blank(c.dtype, v.shape());
}

void Attention::make_ramp() {
  q.fill([](Index /*index*/) { return 0; });
  v.fill([](Index index) { return static_cast<double>(index[1] + 1); });
}

fulmen_problem Attention::problem(fulmen_pass pass) const {
  fulmen_problem p{};
  p.size = sizeof p;
  p.pass = pass;
  p.threads = c.threads;
  p.q = q.layout();
  p.k = k.layout();
  p.v = v.layout();
  p.out = out.layout();
  if (pass == FULMEN_FORWARD || c.from_lse) p.lse = lse.layout(3);
  if (pass == FULMEN_FORWARD || !c.from_lse) {
    p.row_max = row_max.layout(3);
    p.row_sum = row_sum.layout(3);
  }
  if (pass == FULMEN_BACKWARD) {
    p.dout = dout.layout();
    if (c.has_dlse) p.dlse = dlse.layout(3);
    p.dq = dq.layout();
    p.dk = dk.layout();
    p.dv = dv.layout();
  }
  p.q_offsets = layout_of(c.q_offsets);
  p.k_offsets = layout_of(c.k_offsets);
  p.q_lengths = layout_of(c.q_lengths);
  p.k_lengths = layout_of(c.k_lengths);
  p.left = c.left;
  p.right = c.right;
  if (!c.ranges.empty()) {
    const int64_t rows = c.ranges_by_query ? c.queries : 1;
    p.key_ranges = {
        FULMEN_INT32, 4, 0, {c.ranges_by_batch ? c.batch : 1, 1, rows, 2}, {2 * rows, 0, 2, 1}};
  }
  p.has_scale = c.scale ? 1 : 0;
  p.scale = c.scale.value_or(0);
  return p;
}

fulmen_arguments Attention::arguments(fulmen_pass pass) {
  fulmen_arguments a{};
  a.size = sizeof a;
  a.q = q.data();
  a.k = k.data();
  a.v = v.data();
  a.out = out.data();
  if (pass == FULMEN_FORWARD || c.from_lse) a.lse = lse.floats();
  if (pass == FULMEN_FORWARD || !c.from_lse) {
    a.row_max = row_max.floats();
    a.row_sum = row_sum.floats();
  }
  if (pass == FULMEN_BACKWARD) {
    a.dout = dout.data();
    if (c.has_dlse) a.dlse = dlse.floats();
    a.dq = dq.data();
    a.dk = dk.data();
    a.dv = dv.data();
  }
  a.q_offsets = data_of(c.q_offsets);
  a.k_offsets = data_of(c.k_offsets);
  a.q_lengths = data_of(c.q_lengths);
  a.k_lengths = data_of(c.k_lengths);
  a.key_ranges = data_of(c.ranges);
  a.parallel_for = parallel_for;
  return a;
}

void Attention::forward() { run(problem(FULMEN_FORWARD), arguments(FULMEN_FORWARD)); }

void Attention::backward() { run(problem(FULMEN_BACKWARD), arguments(FULMEN_BACKWARD)); }

void Attention::run_both() {
  forward();
  backward();
}

Values Attention::first_channel() const {
  const Values all = out.values();
  Values first;
  for (size_t i = 0; i < all.size(); i += c.v_dim) first.push_back(all[i]);
  return first;
}

std::vector<Values> Attention::results() const {
  return {out.values(), lse.values(), dq.values(), dk.values(), dv.values()};
}

size_t workspace_bytes(const fulmen_problem& problem) {
  size_t bytes = 0;
  check(fulmen_plan_workspace_bytes(make_plan(problem).get(), &bytes));
  return bytes;
}

void run(const fulmen_problem& problem, fulmen_arguments arguments) {
  constexpr int kGuard = 4099;
  const PlanPointer plan = make_plan(problem);
  check(fulmen_plan_workspace_bytes(plan.get(), &arguments.workspace_bytes));
  std::vector<uint8_t> memory(kGuard + arguments.workspace_bytes + kGuard, 0xff);
  arguments.workspace = memory.data() + kGuard;
  check(fulmen_plan_run(plan.get(), &arguments));
  if (std::count(memory.begin(), memory.begin() + kGuard, 0xff) != kGuard ||
      std::count(memory.end() - kGuard, memory.end(), 0xff) != kGuard) {
    throw std::runtime_error("the run wrote outside its workspace");
  }
}

void EveryIsa::SetUp() { setenv("FULMEN_CPU_ISA", GetParam().c_str(), 1); }

void EveryIsa::TearDown() { unsetenv("FULMEN_CPU_ISA"); }

INSTANTIATE_TEST_SUITE_P(Cpu, EveryIsa, testing::ValuesIn(instruction_sets()),
                         [](const auto& test) { return test.param; });

}  // namespace fulmen::cpu_test
