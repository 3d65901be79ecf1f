// Runs one problem, forward and backward, and compares it with the fp64 reference.
#include <chrono>
#include <iostream>
#include <map>
#include <stdexcept>

#include "conformance/gpu.hpp"
#include "conformance/options.hpp"
#include "conformance/reference.hpp"

namespace {

using fulmen::conformance::Attention;
using fulmen::conformance::Case;
using fulmen::conformance::Options;

constexpr const char* kUsage = R"(usage: attend [NAME=VALUE...]
  device=0 dtype=bf16|fp16|fp32 batch=1 queries=200 keys=300 heads=1 kv_heads=1 qk_dim=64 v_dim=64
  scale=X seed=1
  left=N right=N        the window; right=0 is causal
  q_offsets=N,N,...     packed sequences, with k_offsets, and optionally q_lengths and k_lengths
  ranges=BEGIN,END,...  one range of keys for all queries, or one for each
  mixed_storage=0|1 has_dlse=0|1 from_lse=0|1
)";

Case read_case(Options& options) {
  const std::map<std::string, fulmen_dtype> dtypes{
      {"bf16", FULMEN_BFLOAT16}, {"fp16", FULMEN_FLOAT16}, {"fp32", FULMEN_FLOAT32}};
  const auto dtype = dtypes.find(options.one<std::string>("dtype").value_or("bf16"));
  if (dtype == dtypes.end()) throw std::invalid_argument("dtype is bf16, fp16 or fp32");
  const auto bound = [&](const char* name) {
    const std::optional<int> distance = options.one<int>(name);
    return distance ? fulmen_bound{FULMEN_BOTTOM_RIGHT, *distance} : fulmen_bound{};
  };
  Case c{.dtype = dtype->second,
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
         .has_dlse = options.one<bool>("has_dlse").value_or(false),
         .from_lse = options.one<bool>("from_lse").value_or(false),
         .mixed_storage = options.one<bool>("mixed_storage").value_or(false),
         .seed = static_cast<uint32_t>(options.count("seed", 1))};
  c.ranges_by_query = c.ranges.size() > 2;
  if (std::ssize(c.ranges) != (c.ranges_by_query ? 2L * c.queries : 2) && !c.ranges.empty()) {
    throw std::invalid_argument("ranges takes one pair, or one for each query");
  }
  return c;
}

}  // namespace

int main(int count, char** words) try {
  Options options(count, words);
  const int device = options.count("device", 0);
  Attention attention(read_case(options));
  options.finish();
  for (const fulmen_pass pass : {FULMEN_FORWARD, FULMEN_BACKWARD}) {
    const auto start = std::chrono::steady_clock::now();
    const std::string kernel = run_on_gpu(attention, pass, device);
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    std::cout << kernel << ": " << time.count() << " s" << std::endl;
  }
  const std::string breach = compare_with_reference(attention, fulmen::conformance::Device::kGpu);
  std::cout << (breach.empty() ? "matches the reference" : breach) << "\n";
  return breach.empty() ? 0 : 1;
} catch (const std::invalid_argument& error) {
  std::cerr << error.what() << "\n" << kUsage;
  return 2;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
