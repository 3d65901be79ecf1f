#include "conformance/attention.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "fulmen/fulmen.hpp"

namespace fulmen::conformance {
namespace {

void print_list(std::ostream& text, const char* name, const std::vector<int32_t>& list) {
  constexpr size_t kShown = 12;
  if (!list.empty()) text << ", " << name;
  for (size_t i = 0; i < std::min(list.size(), kShown); ++i) text << " " << list[i];
  if (list.size() > kShown) text << " ...";
}

void print_bound(std::ostream& text, const char* name, fulmen_bound bound) {
  if (bound.anchor == FULMEN_UNBOUNDED) return;
  text << ", " << name << " " << bound.distance
       << (bound.anchor == FULMEN_TOP_LEFT ? " from top left" : "");
}

}  // namespace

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

std::ostream& operator<<(std::ostream& text, const Case& c) {
  text << std::array{"", "fp16", "bf16", "fp32"}.at(c.dtype) << ", batch " << c.batch << ", "
       << c.queries << " x " << c.keys << ", heads " << c.heads << "/" << c.kv_heads << ", dims "
       << c.qk_dim << "/" << c.v_dim;
  print_bound(text, "left", c.left);
  print_bound(text, "right", c.right);
  if (c.scale) text << ", scale " << *c.scale;
  if (c.score_shift) text << ", scores shifted by " << *c.score_shift;
  print_list(text, "q_offsets", c.q_offsets);
  print_list(text, "k_offsets", c.k_offsets);
  print_list(text, "q_lengths", c.q_lengths);
  print_list(text, "k_lengths", c.k_lengths);
  print_list(text, "ranges", c.ranges);
  for (const auto& [is_set, name] : {std::pair{c.has_dlse, "dlse"},
                                     {c.from_lse, "from lse"},
                                     {!c.has_backward(), "forward only"},
                                     {c.deterministic, "deterministic"},
                                     {c.mixed_storage, "mixed storage"},
                                     {c.broadcast, "broadcast"},
                                     {c.poison != Poison::kNone, "poisoned rows"}}) {
    if (is_set) text << ", " << name;
  }
  return text;
}

Attention::Attention(Case description) : c(std::move(description)) {
  Dice dice(c.seed);
  const auto blank = [&](fulmen_dtype dtype, Index shape) {
    return Array(dtype, shape, c.mixed_storage ? draw_storage(dice) : Storage{});
  };
  const auto noise = [&](fulmen_dtype dtype, Index shape) {
    Array array = blank(dtype, shape);
    for (int axis = 0; axis < 4; ++axis) {
      if (c.broadcast && dice.one_in(axis % 2 == 0 ? 3 : 12)) array.broadcast(axis);
    }
    array.fill([&](Index /*index*/) { return static_cast<int32_t>(dice.bits()) * 0x1p-30; });
    return array;
  };
  const auto integers = [&](const std::vector<int32_t>& values, Index shape) {
    if (values.empty()) return Array();
    Array array = blank(FULMEN_INT32, shape);
    array.assign({values.begin(), values.end()});
    return array;
  };
  const auto list = [&](const std::vector<int32_t>& values) {
    return integers(values, {std::ssize(values), 1, 1, 1});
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
  q_offsets = list(c.q_offsets);
  k_offsets = list(c.k_offsets);
  q_lengths = list(c.q_lengths);
  k_lengths = list(c.k_lengths);
  key_ranges = integers(c.ranges,
                        {c.ranges_by_batch ? c.batch : 1, 1, c.ranges_by_query ? c.queries : 1, 2});
  if (c.score_shift) {
    constexpr double kFactor = 32;
    q.fill([&](Index i) { return i[3] == 0 ? kFactor : dice.between(-2, 2); });
    k.fill([&](Index i) { return i[3] == 0 ? *c.score_shift / kFactor : dice.between(-2, 2); });
  }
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
  if (c.has_lse(pass)) p.lse = lse.layout(3);
  if (c.has_max_and_sum(pass)) {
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
  p.q_offsets = q_offsets.layout(1);
  p.k_offsets = k_offsets.layout(1);
  p.q_lengths = q_lengths.layout(1);
  p.k_lengths = k_lengths.layout(1);
  p.left = c.left;
  p.right = c.right;
  p.key_ranges = key_ranges.layout();
  p.deterministic = c.deterministic ? 1 : 0;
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
  if (c.has_lse(pass)) a.lse = lse.floats();
  if (c.has_max_and_sum(pass)) {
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
  a.q_offsets = q_offsets.integers();
  a.k_offsets = k_offsets.integers();
  a.q_lengths = q_lengths.integers();
  a.k_lengths = k_lengths.integers();
  a.key_ranges = key_ranges.integers();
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

void run(const fulmen_problem& problem, fulmen_arguments arguments) {
  constexpr int kGuard = 4099;
  const Plan plan(problem);
  arguments.workspace_bytes = plan.workspace_bytes();
  std::vector<uint8_t> memory(kGuard + arguments.workspace_bytes + kGuard, 0xff);
  arguments.workspace = memory.data() + kGuard;
  plan.run(arguments);
  if (std::count(memory.begin(), memory.begin() + kGuard, 0xff) != kGuard ||
      std::count(memory.end() - kGuard, memory.end(), 0xff) != kGuard) {
    throw std::runtime_error("the run wrote outside its workspace");
  }
}

}  // namespace fulmen::conformance
