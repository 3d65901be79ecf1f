#include "gpu/portable/programs.hpp"

#include <algorithm>
#include <array>
#include <span>
#include <string>

#include "gpu/pass.hpp"
#include "gpu/portable/plan.hpp"
#include "problem/error.hpp"

namespace fulmen::portable {
namespace {

// In each table, the first row that is wide enough and fits the device's shared memory is taken.
// The element and the features are filled in then. docs/portable.md explains the numbers.
// clang-format off
constexpr auto kForward16 = std::to_array<ForwardConfig>({
    //    qk    v  sliced  warps  bands  keys  stages  resident
    {{},  64,  64,  false,     4,     2,  128,      2,        2},
    {{},  64,  64,  false,     4,     2,  128,      1,        2},
    {{}, 128, 128,  false,     4,     2,   64,      2,        2},
    {{}, 128, 128,  false,     4,     2,   48,      2,        2},
    {{}, 128, 128,  false,     4,     2,   32,      1,        2},
    {{}, 192, 128,  false,     4,     2,   48,      1,        2},
    {{}, 192, 128,  false,     8,     1,   64,      1,        1},
    {{}, 256, 256,  false,     8,     1,  128,      1,        1},
    {{}, 256, 256,  false,     8,     1,   96,      1,        1},
    {{}, 256, 256,  false,     8,     1,   32,      1,        1},
    {{}, 128, 256,   true,     4,     1,   64,      1,        1},
});
constexpr auto kForward32 = std::to_array<ForwardConfig>({
    //    qk    v  sliced  warps  bands  keys  stages  resident
    {{},  64,  64,  false,     4,     2,   32,      1,        2},
    {{}, 128, 128,  false,     8,     1,   32,      1,        1},
    {{}, 128, 128,   true,     8,     1,   32,      1,        1},
});
constexpr auto kBackward16 = std::to_array<BackwardConfig>({
    //    qk    v  sliced  pairs  bands  queries  stages  dQ columns  shared dQ  resident
    {{},  64,  64,  false,     2,     2,      64,      2,         32,      true,        3},
    {{},  64,  64,  false,     4,     2,      64,      2,         32,     false,        1},
    {{}, 128, 128,  false,     4,     2,      64,      2,         32,      true,        1},
    {{}, 128, 128,  false,     4,     2,      16,      2,         32,     false,        1},
    {{}, 192, 128,  false,     4,     1,      64,      2,         32,     false,        1},
    {{}, 192, 128,  false,     4,     1,      32,      2,         16,     false,        1},
    {{}, 256, 256,  false,     4,     1,      64,      2,         64,     false,        1},
    {{}, 256, 256,  false,     4,     1,      32,      2,         64,     false,        1},
    {{}, 256, 256,  false,     4,     1,      16,      1,         64,     false,        1},
    {{}, 256, 256,   true,     4,     1,      64,      1,         32,     false,        1},
    {{}, 128, 128,   true,     4,     1,      64,      1,         64,     false,        1},
});
constexpr auto kBackward32 = std::to_array<BackwardConfig>({
    //    qk    v  sliced  pairs  bands  queries  stages  dQ columns  shared dQ  resident
    {{},  64,  64,  false,     4,     2,      32,      2,         16,     false,        1},
    {{},  64,  64,  false,     4,     1,      32,      2,         16,     false,        1},
    {{}, 128, 128,  false,     4,     1,      32,      2,         32,     false,        1},
    {{}, 128, 128,  false,     4,     1,      16,      1,         32,     false,        1},
    {{}, 128, 128,   true,     4,     1,      16,      1,         32,     false,        1},
});

// Hooks, caches and loops over items need registers, and so get smaller tiles of scores.
constexpr auto kHookedForward16 = std::to_array<ForwardConfig>({
    //    qk    v  sliced  warps  bands  keys  stages  resident
    {{},  64,  64,  false,     4,     2,   64,      2,        2},
    {{},  64,  64,  false,     8,     1,   64,      2,        1},
    {{}, 128, 128,  false,     4,     2,   32,      2,        2},
    {{}, 128, 128,  false,     8,     1,   64,      2,        1},
    {{}, 192, 128,  false,     8,     1,   64,      1,        1},
    {{}, 256, 256,  false,     8,     1,   32,      2,        1},
    {{}, 256, 256,  false,     8,     1,   32,      1,        1},
    {{}, 128, 256,   true,     4,     1,   32,      1,        1},
});
constexpr auto kHookedForward32 = std::to_array<ForwardConfig>({
    //    qk    v  sliced  warps  bands  keys  stages  resident
    {{},  64,  64,  false,     4,     1,   32,      1,        2},
    {{}, 128, 128,  false,     8,     1,   32,      1,        1},
    {{}, 128, 128,   true,     8,     1,   32,      1,        1},
});
constexpr auto kHookedBackward16 = std::to_array<BackwardConfig>({
    //    qk    v  sliced  pairs  bands  queries  stages  dQ columns  shared dQ  resident
    {{},  64,  64,  false,     4,     2,      32,      2,         16,     false,        1},
    {{},  64,  64,  false,     4,     1,      64,      2,         32,     false,        1},
    {{}, 128, 128,  false,     4,     2,      32,      2,         32,     false,        1},
    {{}, 128, 128,  false,     4,     1,      64,      2,         32,     false,        1},
    {{}, 128, 128,  false,     4,     1,      32,      2,         32,     false,        1},
    {{}, 192, 128,  false,     4,     1,      32,      2,         16,     false,        1},
    {{}, 256, 256,  false,     4,     1,      32,      2,         64,     false,        1},
    {{}, 256, 256,  false,     4,     1,      16,      1,         64,     false,        1},
    {{}, 256, 256,   true,     4,     1,      32,      1,         32,     false,        1},
    {{}, 128, 128,   true,     4,     1,      64,      1,         64,     false,        1},
});
// clang-format on

// The driver keeps this much for each resident block. A device's limit for one block leaves it out.
constexpr int kReservedBytes = 1024;

// A bias's addresses and values take many registers. So one leaves a warp a single band, and more
// leave it only this many columns of scores.
constexpr int kColumnsWithBiases = 32;

int biases_of(const Features& features) {
  return static_cast<int>(std::ranges::count_if(
      features.biases, [](BiasType type) { return type != BiasType::kNone; }));
}

bool needs_registers(const Options& options) {
  return options.features.has_hooks() || options.cache != CacheKind::kNone || options.looping;
}

template <class Config>
Config choose(std::span<const Config> table, const Structure& structure,
              const gpu::DeviceProperties& device) {
  for (Config config : table) {
    config.element = structure.element;
    config.features = structure.options.features;
    config.looping = structure.options.looping;
    if constexpr (requires { config.cache; }) config.cache = structure.options.cache;
    const bool is_wide_enough =
        config.sliced || (structure.qk_dim <= config.qk_dim && structure.v_dim <= config.v_dim);
    const bool has_registers = config.bands == 1 || biases_of(config.features) == 0;
    const int bytes = config.resident_blocks * (config.shared_bytes() + kReservedBytes);
    if (is_wide_enough && has_registers && bytes <= device.shared_bytes + kReservedBytes)
      return config;
  }
  fail(FULMEN_UNSUPPORTED, "CUDA device ", device.ordinal, " (", device.name, ") gives a block ",
       device.shared_bytes, " bytes of shared memory, but the GPU kernels need up to 99 KB.");
}

template <class Config>
std::string name_of(const char* pass, const Config& config, int query_tile, int key_tile) {
  constexpr std::array kElements{"fp16", "bf16", "fp32"};
  return concat("portable-", pass, "-", kElements[static_cast<size_t>(config.element)], "-d",
                config.qk_dim, "-", config.v_dim, config.sliced ? "-sliced-" : "-", query_tile, "x",
                key_tile, gpu::name_of(config.features), config.looping ? "-looping" : "");
}

template <class Config, class... Fields>
std::string source_of(const char* pass, const char* type, const Config& config,
                      const Fields&... fields) {
  return concat(gpu::preamble_of(config.features.lengths), "#include \"portable/", pass,
                "_parameters.h\"\nconstexpr fulmen::portable::", type,
                " kConfig{.element = fulmen::Element{", static_cast<int>(config.element),
                "}, .qk_dim = ", config.qk_dim, ", .v_dim = ", config.v_dim,
                ", .sliced = ", config.sliced, fields..., ", .looping = ", config.looping,
                ", .features = ", gpu::source_of(config.features), "};\n#include \"portable/", pass,
                ".cuh\"\n");
}

}  // namespace

Structure structure_of(const Problem& problem) {
  return {gpu::element_of(problem),
          problem.qk_dim,
          problem.v_dim,
          {gpu::features_of(problem), problem.deterministic != 0, gpu::cache_kind_of(problem),
           problem.free_multiprocessors != 0}};
}

ForwardConfig forward_config(const Structure& structure, const gpu::DeviceProperties& device) {
  const bool is_fp32 = structure.element == Element::kFloat32;
  using Table = std::span<const ForwardConfig>;
  const Table plain = is_fp32 ? Table(kForward32) : kForward16;
  const Table hooked = is_fp32 ? Table(kHookedForward32) : kHookedForward16;
  ForwardConfig config =
      choose(needs_registers(structure.options) ? hooked : plain, structure, device);
  if (biases_of(config.features) > 1) config.key_tile = kColumnsWithBiases;
  // From sm_100 on, ptxas 13.0 needs a few more registers for 128 keys than a thread has.
  if (device.major >= 10 && config.v_dim == 256) config.key_tile = lesser(config.key_tile, 96);
  return config;
}

BackwardConfig backward_config(const Structure& structure, const gpu::DeviceProperties& device) {
  std::span<const BackwardConfig> table = kBackward16;
  if (needs_registers(structure.options)) table = kHookedBackward16;
  if (structure.element == Element::kFloat32) table = kBackward32;
  BackwardConfig config = choose(table, structure, device);
  if (biases_of(config.features) > 1)
    config.query_tile = lesser(config.query_tile, kColumnsWithBiases);
  config.features.sinks = false;
  config.vector_atomics = device.major >= 9;
  config.ordered = structure.options.deterministic;
  return config;
}

gpu::Program program_of(const ForwardConfig& c, const gpu::DeviceProperties& device) {
  return {name_of("forward", c, c.query_tile(), c.key_tile) + gpu::name_of(c.cache),
          source_of("forward", "ForwardConfig", c, ", .warps = ", c.warps, ", .bands = ", c.bands,
                    ", .key_tile = ", c.key_tile, ", .stages = ", c.stages, ", .resident_blocks = ",
                    c.resident_blocks, ", .cache = ", gpu::source_of(c.cache)),
          gpu::arch_of(device)};
}

gpu::Program program_of(const BackwardConfig& c, const gpu::DeviceProperties& device) {
  return {name_of("backward", c, c.query_tile, c.key_tile()) + (c.ordered ? "-ordered" : ""),
          source_of("backward", "BackwardConfig", c, ", .pairs = ", c.pairs, ", .bands = ", c.bands,
                    ", .query_tile = ", c.query_tile, ", .stages = ", c.stages,
                    ", .dq_columns = ", c.dq_columns, ", .shared_dq = ", c.shared_dq,
                    ", .resident_blocks = ", c.resident_blocks,
                    ", .vector_atomics = ", c.vector_atomics, ", .ordered = ", c.ordered),
          gpu::arch_of(device)};
}

std::vector<SizedProgram> all_programs(const gpu::DeviceProperties& device,
                                       const Options& options) {
  std::vector<SizedProgram> programs{{gpu::utility_program(gpu::arch_of(device)), 0}};
  const auto add = [&](const auto& config) {
    const gpu::Program program = program_of(config, device);
    const auto is_same = [&](const SizedProgram& x) { return x.program.source == program.source; };
    if (std::ranges::none_of(programs, is_same))
      programs.push_back({program, config.shared_bytes()});
  };
  for (const Element element : {Element::kFloat16, Element::kBfloat16, Element::kFloat32}) {
    for (int qk_dim = 64; qk_dim <= kMaxHeadDim; qk_dim += 64) {
      for (int v_dim = 64; v_dim <= kMaxHeadDim; v_dim += 64) {
        add(forward_config({element, qk_dim, v_dim, options}, device));
        if (options.cache == CacheKind::kNone)
          add(backward_config({element, qk_dim, v_dim, options}, device));
      }
    }
  }
  return programs;
}

}  // namespace fulmen::portable
