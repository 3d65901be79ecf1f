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
};

Structure structure_of(const Problem& problem) {
  HeadDims dims = kHeadDims.back();
  for (const HeadDims candidate : kHeadDims) {
    if (problem.qk_dim > candidate.qk || problem.v_dim > candidate.v) continue;
    dims = candidate;
    break;
  }
  return {gpu::element_of(problem), dims, problem.is_packed(), problem.has_ranges()};
}

// Shared memory for tiles. The rest holds barriers, work items and statistics.
constexpr int kTileBytes = 224 * 1024;

constexpr int tile_bytes(int rows, int columns) { return rows * columns * 2; }

// A third consumer leaves each 160 registers, which hold scores, weights and an O of 64 columns.
int most_consumers(HeadDims dims) { return dims.v <= 64 ? 3 : 2; }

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
  ForwardConfig config{.element = structure.element,
                       .qk_dim = qk,
                       .v_dim = v,
                       .packed = structure.packed,
                       .ranges = structure.ranges,
                       .scale_first = scale_first,
                       .consumers = consumers,
                       .key_tile = 128,
                       .q_stages = 1,
                       .kv_stages = 2,
                       .staged_output = false};
  // Shared memory goes first to two stages of K and V, then to a second Q, then to O.
  const int q_bytes = tile_bytes(config.query_tile(), qk);
  const int room = kTileBytes - q_bytes;
  config.key_tile = lesser(128, room / (config.kv_stages * tile_bytes(16, qk + v)) * 16);
  const int spare = room - config.kv_stages * tile_bytes(config.key_tile, qk + v);
  if (spare >= q_bytes) config.q_stages = 2;
  config.staged_output = spare >= q_bytes + tile_bytes(config.query_tile(), v);
  return config;
}

BackwardConfig backward_config(const Structure& structure, bool ordered) {
  const auto [qk, v] = structure.dims;
  // A thread's registers for the dK and dV of 64 keys. It needs 80 more for a step, and has 208 in
  // a block of four warpgroups and 240 in one of three.
  const int accumulators = (qk + v) / 2;
  const Roles roles = accumulators <= 128   ? Roles::kOwnDq
                      : accumulators <= 160 ? Roles::kSharedDq
                                            : Roles::kSplit;
  BackwardConfig config{.element = structure.element,
                        .qk_dim = qk,
                        .v_dim = v,
                        .packed = structure.packed,
                        .ranges = structure.ranges,
                        .ordered = ordered,
                        .roles = roles,
                        .query_tile = accumulators <= 64 ? 128 : 64,
                        .kv_stages = qk == 64 ? 2 : 1,
                        .q_stages = qk == 128 ? 3 : 2,
                        .ds_stages = roles == Roles::kSplit ? 1 : 2,
                        .dq_stages = roles == Roles::kOwnDq ? 2 : 1};
  return config;
}

template <class Config>
std::string name_of(const char* pass, const Config& config) {
  return concat(pass, config.element == Element::kFloat16 ? "-fp16" : "-bf16", "-d", config.qk_dim,
                "-", config.v_dim, config.packed ? "-packed" : "", config.ranges ? "-ranges" : "");
}

template <class Config, class... Fields>
std::string source_of(const char* pass, const char* type, const Config& config,
                      const Fields&... fields) {
  return concat("#include \"hopper/", pass, "_parameters.h\"\nconstexpr fulmen::hopper::", type,
                " kConfig{.element = fulmen::Element{", static_cast<int>(config.element),
                "}, .qk_dim = ", config.qk_dim, ", .v_dim = ", config.v_dim,
                ", .packed = ", config.packed, ", .ranges = ", config.ranges, fields...,
                "};\n#include \"hopper/", pass, ".cuh\"\n");
}

}  // namespace

ForwardConfig forward_config(const Problem& problem) {
  const Structure structure = structure_of(problem);
  const bool three = most_consumers(structure.dims) == 3 && fills_three_consumers(problem);
  return forward_config(structure, !is_fusable(problem.scale), three ? 3 : 2);
}

BackwardConfig backward_config(const Problem& problem) {
  const Structure structure = structure_of(problem);
  // A lone key tile has nothing to wait for, and in order it writes dQ with no sums at all.
  const BackwardConfig ordered = backward_config(structure, true);
  const bool in_order = problem.deterministic != 0 || problem.keys <= ordered.key_tile();
  return in_order ? ordered : backward_config(structure, false);
}

gpu::Program program_of(const ForwardConfig& c) {
  return {concat(name_of("forward", c), c.scale_first ? "-scale-first" : "", "-", c.query_tile(),
                 "x", c.key_tile),
          source_of("forward", "ForwardConfig", c, ", .scale_first = ", c.scale_first,
                    ", .consumers = ", c.consumers, ", .key_tile = ", c.key_tile,
                    ", .q_stages = ", c.q_stages, ", .kv_stages = ", c.kv_stages,
                    ", .staged_output = ", c.staged_output),
          kArch};
}

gpu::Program program_of(const BackwardConfig& c) {
  return {concat(name_of("backward", c), c.ordered ? "-ordered" : "", "-", c.query_tile, "x",
                 c.key_tile()),
          source_of("backward", "BackwardConfig", c, ", .ordered = ", c.ordered,
                    ", .roles = fulmen::hopper::Roles{", static_cast<int>(c.roles),
                    "}, .query_tile = ", c.query_tile, ", .kv_stages = ", c.kv_stages,
                    ", .q_stages = ", c.q_stages, ", .ds_stages = ", c.ds_stages,
                    ", .dq_stages = ", c.dq_stages),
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
          for (int consumers = 2; consumers <= most_consumers(dims); ++consumers) {
            programs.push_back(program_of(forward_config(structure, scale_first, consumers)));
          }
        }
      }
    }
  }
  return programs;
}

}  // namespace fulmen::hopper
