// Runs one problem, forward and backward, and compares it with the fp64 reference.
#include <algorithm>
#include <chrono>
#include <iostream>
#include <stdexcept>

#include "conformance/gpu.hpp"
#include "conformance/options.hpp"
#include "conformance/reference.hpp"

namespace fulmen::conformance {
namespace {

constexpr const char* kUsage = R"(usage: attend [NAME=VALUE...]
  device=0              a CUDA device; cpu=1 runs on the CPU
  dtype=bf16            or fp16, fp32, e4m3, e5m2, hif8
  batch=1 queries=200 keys=300 heads=1 kv_heads=1 qk_dim=64 v_dim=64 scale=X seed=1
  left=N right=N        the window; right=0 is causal
  q_offsets=N,N,...     packed sequences, with k_offsets, and optionally q_lengths and k_lengths
  ranges=BEGIN,END,...  one range of keys for all queries, or one for each
  score_shift=N         exact scores, with N added to every dot product
  forward_only=1 deterministic=1 mixed_storage=1 has_dlse=1 from_lse=1
NAME_axes=0111 gives a tensor extent 1 on the axes marked 0.
  mask=bool|bit mask_axes=1111 look=cells|documents|padding|noise
  key_ranges=1|2 key_ranges_axes=111 hidden_queries=1|2 hidden_queries_axes=111    pairs
  blocks=QUERIES,KEYS blocks_axes=11 block_bits=N
  tile_map=1            built apart, for both passes
  softcap=X alibi=linear|sqrt alibi_axes=11 sinks=1 dsinks=1
  bias=TYPE bias_axes=1111 bias_scale=X bias_values=noise|inf|lowest|huge bias_aligned=1 dbias=TYPE
                        and the same for bias2
  relative_bias=TYPE relative_bias_axes=11 relative_length=129 relative_center=64
  drelative_bias=TYPE origin=N origin_top_left=1 position_offsets=N,N,...
  dropout=P             with seed_tensor=1, or dropout_mask=bool|bit dropout_mask_axes=1111
  weights=TYPE weights_axes=1111
  tail=N                the last N of qk_dim
  wide=1                fp32 results; or out=TYPE dout=TYPE gradients=TYPE
  scales=BLOCK scales_axes=11    for every 8-bit tensor; 0 is a single block
)";

bool flag(Options& options, const std::string& name) {
  return options.one<bool>(name).value_or(false);
}

// The place of the option's value among the names.
std::optional<int> choice(Options& options, const std::string& name,
                          std::span<const char* const> names) {
  const std::optional<std::string> value = options.one<std::string>(name);
  if (!value) return std::nullopt;
  const auto found = std::find(names.begin(), names.end(), *value);
  if (found == names.end()) throw std::invalid_argument(name + " cannot be " + *value);
  return found - names.begin();
}

fulmen_dtype type(Options& options, const std::string& name, fulmen_dtype otherwise = {}) {
  return static_cast<fulmen_dtype>(choice(options, name, kTypeNames).value_or(otherwise));
}

Axes axes(Options& options, const std::string& name) {
  const std::string digits = options.one<std::string>(name + "_axes").value_or("");
  if (digits.size() > 4 || digits.find_first_not_of("01") != std::string::npos) {
    throw std::invalid_argument(name + "_axes takes a 0 or a 1 for each axis");
  }
  Axes all = kAllAxes;
  for (size_t axis = 0; axis < digits.size(); ++axis) all.at(axis) = digits[axis] == '1';
  return all;
}

OverScores over_scores(Options& options, const std::string& name) {
  return {type(options, name), axes(options, name)};
}

RangeForm range_form(Options& options, const std::string& name, int heads) {
  const Axes full = axes(options, name);
  return {options.count(name, 0), full[0], full[1] ? heads : 1, full[2]};
}

BiasForm bias_form(Options& options, const std::string& name) {
  return {type(options, name),
          axes(options, name),
          options.one<float>(name + "_scale").value_or(0),
          static_cast<BiasValues>(choice(options, name + "_values", kBiasValuesNames).value_or(0)),
          options.one<bool>(name + "_aligned").value_or(true),
          type(options, "d" + name)};
}

void read_masks(Options& options, Case& c) {
  c.ranges_by_query = c.ranges.size() > 2;
  if (std::ssize(c.ranges) != (c.ranges_by_query ? 2L * c.queries : 2) && !c.ranges.empty()) {
    throw std::invalid_argument("ranges takes one pair, or one for each query");
  }
  c.key_ranges = range_form(options, "key_ranges", c.heads);
  c.hidden_queries = range_form(options, "hidden_queries", c.kv_heads);
  c.mask = over_scores(options, "mask");
  c.look = static_cast<Look>(choice(options, "look", kLookNames).value_or(0));
  c.has_tile_map = flag(options, "tile_map");
  const std::vector<int> sides = options.list<int>("blocks");
  if (sides.empty()) return;
  if (sides.size() != 2 || std::min(sides[0], sides[1]) < 1) {
    throw std::invalid_argument("blocks takes the queries and keys of one block");
  }
  c.blocks = {sides[0], sides[1], axes(options, "blocks"), options.count("block_bits", 0)};
}

void read_terms(Options& options, Case& c) {
  c.softcap = options.one<float>("softcap").value_or(0);
  if (const auto form = choice(options, "alibi", std::array{"linear", "sqrt"})) {
    c.alibi = static_cast<fulmen_alibi>(*form);
    c.alibi_axes = axes(options, "alibi");
  }
  c.bias = bias_form(options, "bias");
  c.bias2 = bias_form(options, "bias2");
  if (const fulmen_dtype table = type(options, "relative_bias"); table != FULMEN_ABSENT) {
    c.relative_bias = {table, axes(options, "relative_bias"), options.count("relative_length", 129),
                       options.one<int>("relative_center").value_or(64),
                       type(options, "drelative_bias")};
  }
  c.origin = {flag(options, "origin_top_left") ? FULMEN_TOP_LEFT : FULMEN_UNBOUNDED,
              options.one<int>("origin").value_or(0)};
  c.position_offsets = options.list<int32_t>("position_offsets");
  c.has_dsinks = flag(options, "dsinks");
  c.has_sinks = flag(options, "sinks") || c.has_dsinks;
}

void read_dropout_and_types(Options& options, Case& c) {
  c.dropout = options.one<double>("dropout").value_or(0);
  c.has_seed_tensor = flag(options, "seed_tensor");
  c.dropout_mask = over_scores(options, "dropout_mask");
  if (c.dropout != 0 && c.dropout_mask.dtype == FULMEN_ABSENT) {
    c.dropout_seed = 0x1234500000000 + c.seed;
    c.dropout_offset = 0x6700000089;
  }
  c.weights = over_scores(options, "weights");
  c.tail = options.count("tail", 0);
  if (c.tail >= c.qk_dim) throw std::invalid_argument("tail must be less than qk_dim");
  const fulmen_dtype results = flag(options, "wide") ? FULMEN_FLOAT32 : FULMEN_ABSENT;
  c.out_dtype = type(options, "out", results);
  c.dout_dtype = type(options, "dout");
  c.gradient_dtype = type(options, "gradients", results);
  if (const int block = options.one<int>("scales").value_or(-1); block >= 0) {
    c.q_scales = c.k_scales = c.v_scales = {true, axes(options, "scales"), block};
    if (has_eight_bits(c.dout_dtype)) c.dout_scales = c.q_scales;
  }
}

Case read_case(Options& options) {
  const auto bound = [&](const char* name) {
    const std::optional<int> distance = options.one<int>(name);
    return distance ? fulmen_bound{FULMEN_BOTTOM_RIGHT, *distance} : fulmen_bound{};
  };
  Case c{.dtype = type(options, "dtype", FULMEN_BFLOAT16),
         .batch = options.count("batch", 1),
         .queries = options.count("queries", 200),
         .keys = options.count("keys", 300),
         .heads = options.count("heads", 1),
         .kv_heads = options.count("kv_heads", 1),
         .qk_dim = options.count("qk_dim", 64),
         .v_dim = options.count("v_dim", 64),
         .left = bound("left"),
         .right = bound("right"),
         .scale = options.one<float>("scale"),
         .q_offsets = options.list<int32_t>("q_offsets"),
         .k_offsets = options.list<int32_t>("k_offsets"),
         .q_lengths = options.list<int32_t>("q_lengths"),
         .k_lengths = options.list<int32_t>("k_lengths"),
         .ranges = options.list<int32_t>("ranges"),
         .has_dlse = flag(options, "has_dlse"),
         .from_lse = flag(options, "from_lse"),
         .deterministic = flag(options, "deterministic"),
         .score_shift = options.one<int>("score_shift"),
         .mixed_storage = flag(options, "mixed_storage"),
         .poison = Poison::kOutsideSequences,
         .seed = static_cast<uint32_t>(options.count("seed", 1)),
         .forward_only = flag(options, "forward_only")};
  if (c.from_lse) c.saved = Saved::kWhatBackwardReads;
  read_masks(options, c);
  read_terms(options, c);
  read_dropout_and_types(options, c);
  return c;
}

bool attend(Options options) {
  const int device = options.count("device", 0);
  const bool on_cpu = flag(options, "cpu");
  const Case c = read_case(options);
  options.finish();
  Attention attention(c);
  poison_unused_rows(attention);
  Device where = Device::kCpu;
  for (const fulmen_pass pass : {FULMEN_FORWARD, FULMEN_BACKWARD}) {
    if (pass == FULMEN_BACKWARD && !c.has_backward()) break;
    const auto start = std::chrono::steady_clock::now();
    if (on_cpu) pass == FULMEN_FORWARD ? attention.forward() : attention.backward();
    const std::string kernel = on_cpu ? "cpu" : run_on_gpu(attention, pass, device);
    if (!on_cpu && pass == FULMEN_FORWARD) where = gpu_of(kernel);
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    std::cout << kernel << ": " << time.count() << " s" << std::endl;
  }
  const std::string breach = compare_with_reference(attention, where);
  std::cout << (breach.empty() ? "matches the reference" : breach) << "\n";
  return breach.empty();
}

}  // namespace
}  // namespace fulmen::conformance

int main(int count, char** words) try {
  return fulmen::conformance::attend({count, words}) ? 0 : 1;
} catch (const std::invalid_argument& error) {
  std::cerr << error.what() << "\n" << fulmen::conformance::kUsage;
  return 2;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
