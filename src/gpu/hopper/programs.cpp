#include "gpu/hopper/programs.hpp"

#include <array>
#include <string>

#include "gpu/hopper/pass.hpp"
#include "gpu/hopper/plan.hpp"
#include "problem/error.hpp"

namespace fulmen::hopper {
namespace {

constexpr const char* kArch = "sm_90a";

struct HeadDims {
  int qk;
  int v;
};
constexpr std::array<HeadDims, 4> kHeadDims{{{64, 64}, {128, 128}, {192, 128}, {256, 256}}};

// What a kernel's source depends on. Never a length, a count or a stride.
struct Structure {
  Element element;
  HeadDims dims;
  bool packed;
  bool ranges;
  Features features{};
  bool bias_suits_tma = false;
  bool eight_bit = false;
  bool sliced = false;
  CacheKind cache = CacheKind::kNone;
};

Structure structure_of(const Problem& problem) {
  HeadDims dims = kHeadDims.back();
  for (const HeadDims candidate : kHeadDims) {
    if (problem.qk_dim > candidate.qk || problem.v_dim > candidate.v) continue;
    dims = candidate;
    break;
  }
  return {gpu::element_of(problem),  dims,
          problem.is_packed(),       problem.has_ranges(),
          gpu::features_of(problem), bias_suits_tma(problem)};
}

// Shared memory for tiles. The rest holds barriers, work items and statistics.
constexpr int kTileBytes = 224 * 1024;

constexpr int tile_bytes(int rows, int columns) { return rows * columns * 2; }

// Whether consumers load a value for each score themselves, which takes registers and much code.
bool loads_biases(const Structure& structure) {
  const Features& features = structure.features;
  return (features.has_bias(0) && !structure.bias_suits_tma) || features.has_bias(1) ||
         features.has_bias(kRelativeBias);
}

// A third consumer leaves each 160 registers, which hold scores, weights and an O of 64 columns.
int most_consumers(const Structure& structure) {
  const bool has_eight_bits = structure.eight_bit || structure.cache == CacheKind::kEightBit;
  return structure.dims.v <= 64 && !structure.features.has_hooks() && !has_eight_bits ? 3 : 2;
}

// One warp widens 8-bit codes too slowly. A second warpgroup of them leaves a consumer 208
// registers.
int loaders_for(const Structure& structure) {
  const bool has_room = structure.dims.v <= 128 && !structure.features.has_hooks();
  return structure.cache == CacheKind::kEightBit && has_room ? 3 : 1;
}

// Three consumers hide the exponentials better and run a fifth faster, but their taller tile wastes
// more past the last query and along the edges of a mask.
bool fills_three_consumers(const Problem& p) {
  const int32_t queries = p.is_packed() ? p.queries / greater(p.sequences, 1) : p.queries;
  const Band band = p.band.resolve(p.queries, p.keys);
  const auto scores = [&](int32_t tile) {
    const double rows = round_up(queries, tile);
    if (!is_uneven(p)) return rows;
    return rows *
           (lesser(rows + 2.0 * greater(p.keys - p.queries, 0), 2.0 * (band.high - band.low)) +
            tile);
  };
  return scores(3 * kGroupRows) < 1.2 * scores(2 * kGroupRows);
}

ForwardConfig forward_config(const Structure& structure, bool scale_first, int consumers) {
  const auto [qk, v] = structure.dims;
  ForwardConfig config{
      .element = structure.element,
      .qk_dim = qk,
      .v_dim = v,
      .packed = structure.packed,
      .ranges = structure.ranges,
      .scale_first = scale_first && !structure.features.has_terms() && !structure.eight_bit,
      .features = structure.features,
      .eight_bit = structure.eight_bit,
      .sliced = structure.sliced,
      .cache = structure.cache,
      .consumers = consumers,
      .loaders = loaders_for(structure),
      .key_tile = 128,
      .q_stages = 1,
      .kv_stages = 2,
      .staged_output = false,
      .staged_bias = structure.bias_suits_tma};
  // Shared memory goes first to two stages of K, V and the bias, then to a second Q, then to O.
  const int narrowing = config.eight_bit ? 2 : 1;
  const int q_bytes = tile_bytes(config.query_tile(), qk / narrowing);
  const int room = kTileBytes - q_bytes;
  const int key_bytes =
      tile_bytes(1, (qk + v) / narrowing + (config.staged_bias ? config.query_tile() : 0));
  const Features& features = config.features;
  const int unit = features.mapped || config.staged_bias ? 64 : features.has_hooks() ? 32 : 16;
  if (room < 2 * unit * key_bytes) config.kv_stages = 1;
  // Its steps are too short to hide a load behind one.
  if (config.eight_bit) config.kv_stages = qk <= 128 ? 4 : 3;
  config.key_tile = lesser(loads_biases(structure) ? 64 : 128,
                           room / (config.kv_stages * key_bytes) / unit * unit);
  const int spare = room - config.kv_stages * config.key_tile * key_bytes;
  if (spare >= q_bytes) config.q_stages = 2;
  config.staged_output =
      !config.features.wide && spare >= q_bytes + tile_bytes(config.query_tile(), v);
  return config;
}

int bytes_of(const BackwardConfig& c) {
  const int columns = c.qk_dim + c.v_dim;
  const int scores = tile_bytes(c.query_tile, c.key_tile());
  const int dq_slots = c.dq_stages * (c.roles == Roles::kSharedDq ? 2 : 1);
  return c.kv_stages * tile_bytes(c.key_tile(), columns) +
         c.q_stages * (tile_bytes(c.query_tile, columns) + (c.staged_bias ? scores : 0)) +
         (c.ds_stages + (c.roles == Roles::kSplit ? 1 : 0)) * scores +
         dq_slots * kGroupRows * kSlabColumns * int{sizeof(float)};
}

BackwardConfig backward_config(const Structure& structure, bool ordered) {
  const auto [qk, v] = structure.dims;
  // A thread's registers for the dK and dV of 64 keys. It needs 80 more for a step, and has 208 in
  // a block of four warpgroups and 240 in one of three.
  // Softcap and dropout need a second copy of the weights, which dropout can do without at a pinch.
  const Features& features = structure.features;
  const int extra = features.softcap || (features.has_dropout() && qk != 128) ? 32 : 0;
  const int accumulators = (qk + v) / 2 + extra;
  const Roles roles = accumulators <= 128   ? Roles::kOwnDq
                      : accumulators <= 160 ? Roles::kSharedDq
                                            : Roles::kSplit;
  BackwardConfig config{.element = structure.element,
                        .qk_dim = qk,
                        .v_dim = v,
                        .packed = structure.packed,
                        .ranges = structure.ranges,
                        .ordered = ordered,
                        .features = features,
                        .roles = roles,
                        .query_tile = accumulators <= 64 && !features.has_terms() ? 128 : 64,
                        .kv_stages = qk == 64 ? 2 : 1,
                        .q_stages = 2,
                        .ds_stages = roles == Roles::kSplit ? 1 : 2,
                        .dq_stages = 1,
                        .staged_bias = false};
  if (roles == Roles::kOwnDq && config.query_tile * qk > kGroupRows * kSlabColumns)
    config.dq_stages = 2;
  // What is left of shared memory goes first to the bias, then to a third stage of Q and dO.
  config.staged_bias = structure.bias_suits_tma;
  if (bytes_of(config) > kTileBytes) config.staged_bias = false;
  config.q_stages = 3;
  if (bytes_of(config) > kTileBytes) config.q_stages = 2;
  return config;
}

template <class Config>
std::string name_of(const char* pass, const Config& config) {
  return concat(pass, config.element == Element::kFloat16 ? "-fp16" : "-bf16", "-d", config.qk_dim,
                "-", config.v_dim, config.packed ? "-packed" : "", config.ranges ? "-ranges" : "",
                gpu::name_of(config.features), config.staged_bias ? "-staged" : "");
}

template <class Config, class... Fields>
std::string source_of(const char* pass, const char* type, const Config& config,
                      const Fields&... fields) {
  return concat("#include \"hopper/", pass, "_parameters.h\"\nconstexpr fulmen::hopper::", type,
                " kConfig{.element = fulmen::Element{", static_cast<int>(config.element),
                "}, .qk_dim = ", config.qk_dim, ", .v_dim = ", config.v_dim,
                ", .packed = ", config.packed, ", .ranges = ", config.ranges, fields...,
                ", .staged_bias = ", config.staged_bias, "};\n#include \"hopper/", pass,
                ".cuh\"\n");
}

}  // namespace

ForwardConfig forward_config(const Problem& problem) {
  Structure structure = structure_of(problem);
  structure.eight_bit = takes_eight_bits(problem);
  if (structure.eight_bit) {
    structure.dims = {problem.qk_dim <= 128 ? 128 : 256, problem.v_dim <= 64 ? 64 : 128};
  } else if (problem.qk_dim > structure.dims.qk) {
    structure.dims.qk = 512;
    structure.bias_suits_tma = false;
  }
  structure.sliced = problem.v_dim > structure.dims.v;
  structure.cache = gpu::cache_kind_of(problem);
  // Tiles decide the order of the sums, so then they must not follow from lengths or packing.
  const bool is_invariant = problem.batch_invariant != 0;
  if (is_invariant) structure.bias_suits_tma = false;
  const bool three =
      most_consumers(structure) == 3 && (is_invariant || fills_three_consumers(problem));
  return forward_config(structure, !is_fusable(problem.scale), three ? 3 : 2);
}

BackwardConfig backward_config(const Problem& problem) {
  const Structure structure = structure_of(problem);
  // A lone key tile has nothing to wait for, and in order it writes dQ with no sums at all.
  const BackwardConfig ordered = backward_config(structure, true);
  const bool is_alone = problem.keys <= ordered.key_tile();
  // Drawing lengthens a step enough to hide the waits, and short sequences gain from the lesser
  // traffic.
  const bool hides_waits = structure.features.dropout == DropoutSource::kDrawn &&
                           ordered.roles == Roles::kOwnDq && is_causal(problem) &&
                           problem.keys <= 4096;
  const bool in_order = problem.deterministic != 0 || is_alone || hides_waits;
  return in_order ? ordered : backward_config(structure, false);
}

gpu::Program program_of(const ForwardConfig& c) {
  return {concat(name_of("forward", c), c.eight_bit ? "-e4m3" : "", c.sliced ? "-sliced" : "",
                 gpu::name_of(c.cache), c.scale_first ? "-scale-first" : "", "-", c.query_tile(),
                 "x", c.key_tile),
          source_of("forward", "ForwardConfig", c, ", .scale_first = ", c.scale_first,
                    ", .features = ", gpu::source_of(c.features), ", .eight_bit = ", c.eight_bit,
                    ", .sliced = ", c.sliced, ", .cache = ", gpu::source_of(c.cache),
                    ", .consumers = ", c.consumers, ", .loaders = ", c.loaders,
                    ", .key_tile = ", c.key_tile, ", .q_stages = ", c.q_stages,
                    ", .kv_stages = ", c.kv_stages, ", .staged_output = ", c.staged_output),
          kArch};
}

gpu::Program program_of(const BackwardConfig& c) {
  return {concat(name_of("backward", c), c.ordered ? "-ordered" : "", "-", c.query_tile, "x",
                 c.key_tile()),
          source_of("backward", "BackwardConfig", c, ", .ordered = ", c.ordered, ", .features = ",
                    gpu::source_of(c.features), ", .roles = fulmen::hopper::Roles{",
                    static_cast<int>(c.roles), "}, .query_tile = ", c.query_tile,
                    ", .kv_stages = ", c.kv_stages, ", .q_stages = ", c.q_stages,
                    ", .ds_stages = ", c.ds_stages, ", .dq_stages = ", c.dq_stages),
          kArch};
}

std::vector<gpu::Program> all_programs() {
  std::vector<gpu::Program> programs{gpu::utility_program(kArch)};
  for (const Element element : {Element::kFloat16, Element::kBfloat16}) {
    for (const HeadDims dims : kHeadDims) {
      for (int features = 0; features < 4; ++features) {
        const Structure structure{element, dims, (features & 1) != 0, (features & 2) != 0};
        for (const bool ordered : {false, true}) {
          programs.push_back(program_of(backward_config(structure, ordered)));
        }
        for (const bool scale_first : {false, true}) {
          for (int consumers = 2; consumers <= most_consumers(structure); ++consumers) {
            programs.push_back(program_of(forward_config(structure, scale_first, consumers)));
          }
        }
      }
    }
  }
  return programs;
}

std::vector<gpu::Program> sample_programs(bool whole) {
  std::vector<gpu::Program> programs;
  for (const bool backward : {false, true}) {
    size_t row = 0;
    for (const Features& features : gpu::sample_features(backward)) {
      ++row;
      for (size_t i = 0; i < (whole ? 16 : 4); ++i) {
        const size_t turn = i + i / 4 + row;
        const bool packed = turn % 2 == 1;
        const Structure structure{Element::kBfloat16,
                                  kHeadDims[i % 4],
                                  packed,
                                  !features.mapped && turn % 3 == 0,
                                  features,
                                  !packed && features.biases[0] == BiasType::kBfloat16};
        programs.push_back(backward ? program_of(backward_config(structure, turn / 2 % 2 == 1))
                                    : program_of(forward_config(structure, false, 2)));
      }
    }
  }
  constexpr Element kBf16 = Element::kBfloat16;
  const Features ending{.sinks = true, .wide = true};
  const Features mapped{.mapped = true};
  for (const Structure& structure : std::initializer_list<Structure>{
           {kBf16, {128, 128}, false, false, {}, false, true, false},
           {kBf16, {128, 64}, false, false, ending, false, true, false},
           {kBf16, {256, 128}, true, false, {}, false, true, true},
           {kBf16, {128, 128}, true, true, ending, false, true, false},
           {kBf16, {256, 256}, true, true, {}, false, false, true},
           {kBf16, {512, 256}, false, false, {}, false, false, true},
           {kBf16, {512, 256}, true, false, mapped, false, false, true}}) {
    programs.push_back(program_of(forward_config(structure, false, 2)));
  }
  return programs;
}

std::vector<gpu::Program> sample_cache_programs(bool whole) {
  std::vector<gpu::Program> programs;
  const auto add = [&](HeadDims dims, bool packed, CacheKind cache, const Features& features = {}) {
    const size_t turn = programs.size();
    Structure structure{turn % 2 == 0 ? Element::kBfloat16 : Element::kFloat16, dims, packed,
                        !features.mapped && turn % 3 == 2, features};
    structure.sliced = dims.qk == 512;
    structure.bias_suits_tma =
        !packed && !structure.sliced && features.biases[0] == BiasType::kBfloat16;
    structure.cache = cache;
    programs.push_back(program_of(forward_config(structure, false, most_consumers(structure))));
  };
  using enum CacheKind;
  if (!whole) {
    for (const HeadDims dims : kHeadDims) add(dims, dims.qk != 192, kPlain);
    add(kHeadDims[1], true, kEightBit);
    add({512, 256}, false, kEightBit, {.softcap = true});
    add(kHeadDims[1], true, kPlain, {.mapped = true});
    return programs;
  }
  std::vector<Features> samples = gpu::sample_features(false);
  samples.emplace_back();
  for (const Features& features : samples) {
    for (int form = 0; form < 4; ++form) {
      const CacheKind cache = form < 2 ? kPlain : kEightBit;
      for (const HeadDims dims : kHeadDims) add(dims, form % 2 == 0, cache, features);
      add({512, 256}, form % 2 == 0, cache, features);
    }
  }
  return programs;
}

}  // namespace fulmen::hopper
