#include "conformance/attention.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "conformance/tensors.hpp"
#include "fulmen/fulmen.hpp"

namespace fulmen::conformance {
namespace {

bool is_passed(const Field& field, const Case& c, fulmen_pass pass) {
  if (field.array == &Attention::lse) return c.has_lse(pass);
  if (field.array == &Attention::row_max || field.array == &Attention::row_sum) {
    return c.has_max_and_sum(pass);
  }
  if (field.array == &Attention::dlse && !c.has_dlse) return false;
  if (field.role == Field::kForwardResult) return pass == FULMEN_FORWARD;
  return field.role < Field::kBackwardInput || pass == FULMEN_BACKWARD;
}

}  // namespace

// Asks the compiler, so that a set which the library fails to offer is a failure and not a skip.
std::vector<std::string> instruction_sets() {
  std::vector<std::string> sets{"plain"};
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.emplace_back("avx2");
  if (__builtin_cpu_supports("avx512vl")) sets.emplace_back("avx512");
  if (__builtin_cpu_supports("avx512bf16")) sets.emplace_back("avx512bf16");
  // Linux's list of the processor's states has AMX's tiles.
  if (uint64_t states = 0;
      syscall(SYS_arch_prctl, 0x1021, &states) == 0 && (states >> 18 & 1) != 0) {
    sets.emplace_back("amx");
  }
#elif defined(__aarch64__)
  sets.emplace_back("neon");
#endif
  return sets;
}

std::span<const Field> fields() {
#define FIELD(name, rank, role)                                                             \
  Field {                                                                                   \
#name, &Attention::name, &fulmen_problem::name, offsetof(fulmen_arguments, name), rank, \
        Field::role                                                                         \
  }
  static constexpr std::array kFields{
      FIELD(q, 4, kInput),
      FIELD(k, 4, kInput),
      FIELD(v, 4, kInput),
      FIELD(q_tail, 4, kInput),
      FIELD(k_tail, 4, kInput),
      FIELD(bias, 4, kInput),
      FIELD(bias2, 4, kInput),
      FIELD(dropout_mask, 4, kInput),
      FIELD(relative_bias, 3, kInput),
      FIELD(q_scales, 3, kInput),
      FIELD(k_scales, 3, kInput),
      FIELD(v_scales, 3, kInput),
      FIELD(alibi_slopes, 2, kInput),
      FIELD(position_offsets, 1, kInput),
      FIELD(sinks, 1, kInput),
      FIELD(dropout_seed, 1, kInput),
      FIELD(page_table, 2, kInput),
      FIELD(new_k, 4, kInput),
      FIELD(new_k_tail, 4, kInput),
      FIELD(new_v, 4, kInput),
      FIELD(rotary_cos, 2, kInput),
      FIELD(rotary_sin, 2, kInput),
      FIELD(rotary_positions, 1, kInput),
      FIELD(rotary_rates, 1, kInput),
      FIELD(k_slot_scales, 4, kInput),
      FIELD(v_slot_scales, 4, kInput),
      FIELD(v_offsets, 1, kInput),
      FIELD(out_offsets, 1, kInput),
      FIELD(cache_lengths, 1, kMask),
      FIELD(cache_starts, 1, kMask),
      FIELD(page_offsets, 1, kMask),
      FIELD(new_offsets, 1, kMask),
      FIELD(recent_mask, 4, kMask),
      FIELD(q_offsets, 1, kMask),
      FIELD(k_offsets, 1, kMask),
      FIELD(q_lengths, 1, kMask),
      FIELD(k_lengths, 1, kMask),
      FIELD(key_ranges, 4, kMask),
      FIELD(hidden_queries, 4, kMask),
      FIELD(mask, 4, kMask),
      FIELD(blocks, 4, kMask),
      FIELD(block_bits, 3, kMask),
      FIELD(out, 4, kSaved),
      FIELD(lse, 3, kSaved),
      FIELD(row_max, 3, kSaved),
      FIELD(row_sum, 3, kSaved),
      FIELD(weights, 4, kForwardResult),
      FIELD(dout, 4, kBackwardInput),
      FIELD(dlse, 3, kBackwardInput),
      FIELD(dout_scales, 3, kBackwardInput),
      FIELD(dq, 4, kGradient),
      FIELD(dk, 4, kGradient),
      FIELD(dv, 4, kGradient),
      FIELD(dq_tail, 4, kGradient),
      FIELD(dk_tail, 4, kGradient),
      FIELD(dbias, 4, kGradient),
      FIELD(dbias2, 4, kGradient),
      FIELD(drelative_bias, 3, kGradient),
      FIELD(dsinks, 1, kGradient),
  };
#undef FIELD
  return kFields;
}

char* Field::pointer(const fulmen_arguments& arguments) const {
  char* data = nullptr;
  std::memcpy(&data, reinterpret_cast<const char*>(&arguments) + pointer_offset, sizeof data);
  return data;
}

void Field::point(fulmen_arguments& arguments, void* data) const {
  std::memcpy(reinterpret_cast<char*>(&arguments) + pointer_offset, &data, sizeof data);
}

Attention::Attention(Case description) : c(std::move(description)) { make_tensors(*this); }

void Attention::make_ramp() {
  q.fill([](Index /*index*/) { return 0; });
  v.fill([](Index index) { return static_cast<double>(index[1] + 1); });
}

fulmen_problem Attention::map_problem() const {
  Problem p;
  p.threads = c.threads;
  p.q = q.layout();
  p.k = k.layout();
  p.v = v.layout();
  if (c.cache.v_in_k) {
    p.v = p.k;
    p.v.shape[3] = c.v_dim;
    p.v_in_k = 1;
  }
  p.out = out.layout();
  // Only v_offsets and out_offsets would allow other tokens, and rotary_rates another type.
  if (v_offsets.is_present()) p.v.shape[1] = p.k.shape[1];
  if (out_offsets.is_present()) {
    p.out = compact(out.dtype(), {c.batch, c.queries, c.heads, c.v_dim});
  }
  if (!c.cache.is_present) p.k.dtype = p.v.dtype = p.q.dtype;
  p.page_table = page_table.layout(2);
  p.new_k = new_k.layout();
  p.new_v = new_v.layout();
  p.cache_counting = c.cache.counting;
  for (const Field& field : fields()) {
    if (field.role == Field::kMask) p.*field.layout = (this->*field.array).layout(field.rank);
  }
  p.block_queries = c.blocks.queries;
  p.block_keys = c.blocks.keys;
  p.has_tile_map = c.has_tile_map ? 1 : 0;
  return p;
}

fulmen_arguments Attention::map_arguments() {
  Arguments a;
  for (const Field& field : fields()) {
    if (field.role == Field::kMask) field.point(a, (this->*field.array).data());
  }
  a.tile_map = tile_map.empty() ? nullptr : tile_map.data();
  a.tile_map_bytes = tile_map.size();
  a.parallel_for = parallel_for;
  return a;
}

fulmen_problem Attention::problem(fulmen_pass pass) const {
  fulmen_problem p = map_problem();
  p.pass = pass;
  for (const Field& field : fields()) {
    const Array& array = this->*field.array;
    if (is_passed(field, c, pass) && array.is_present()) p.*field.layout = array.layout(field.rank);
  }
  p.left = c.left;
  p.right = c.right;
  p.deterministic = c.deterministic ? 1 : 0;
  p.has_scale = c.scale ? 1 : 0;
  p.scale = c.scale.value_or(0);
  p.softcap = c.softcap;
  p.alibi = c.alibi.value_or(FULMEN_ALIBI_LINEAR);
  p.bias_scale = c.bias.scale;
  p.bias2_scale = c.bias2.scale;
  p.relative_center = c.relative_bias.center;
  p.origin = c.origin;
  p.dropout = c.dropout;
  p.q_scale_block = c.q_scales.block;
  p.k_scale_block = c.k_scales.block;
  p.v_scale_block = c.v_scales.block;
  if (pass == FULMEN_BACKWARD) p.dout_scale_block = c.dout_scales.block;
  p.rotary_column = c.rotary.column;
  p.rotary_interleaved = c.rotary.interleaved ? 1 : 0;
  p.rotary_same_position = c.rotary.same_position ? 1 : 0;
  p.batch_invariant = c.batch_invariant && pass == FULMEN_FORWARD ? 1 : 0;
  p.free_multiprocessors = c.free_multiprocessors;
  p.out_scale = c.out_scale;
  p.tail_scale = c.reading.tail_scale;
  if (c.cache.v_in_k && k_slot_scales.is_present()) {
    p.v_slot_scales = p.k_slot_scales;
    p.v_slot_scales.shape[3] = int64_t{c.reading.k_groups} * c.v_dim / k.shape()[3];
  }
  return p;
}

fulmen_arguments Attention::arguments(fulmen_pass pass) {
  fulmen_arguments a = map_arguments();
  for (const Field& field : fields()) {
    if (is_passed(field, c, pass)) field.point(a, (this->*field.array).data());
  }
  if (c.cache.v_in_k) a.v = a.k, a.v_slot_scales = a.k_slot_scales;
  if (!c.has_seed_tensor) {
    a.seed = c.dropout_seed;
    a.seed_offset = c.dropout_offset;
  }
  a.dropout_first_query = c.dropout_first_query;
  a.dropout_first_key = c.dropout_first_key;
  a.dropout_heads_before = c.dropout_heads_before;
  a.dropout_heads_after = c.dropout_heads_after;
  return a;
}

void Attention::forward() {
  if (c.has_tile_map) {
    const Plan plan(map_problem());
    tile_map.assign(plan.tile_map_bytes(), 0xa5);
    plan.build_tile_map(map_arguments());
  }
  run(problem(FULMEN_FORWARD), arguments(FULMEN_FORWARD));
}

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
