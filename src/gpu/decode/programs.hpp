// The closed set of decode kernels: which one serves a problem on a device, and its source.
#pragma once

#include <vector>

#include "decode/parameters.h"
#include "gpu/device.hpp"
#include "problem/problem.hpp"

namespace fulmen::decode {

// Up to this many queries, a sequence is better off with the decode kernels.
constexpr int32_t kFewQueries = 16;

constexpr int kWidestHead = 256;
constexpr int kLatentQkDim = 576;
constexpr int kLatentVDim = 512;

// All that a kernel's source depends on, besides the device.
struct Structure {
  Element element;
  Codes codes;
  int dim;   // The larger of the two. Above kWidestHead, the attention is latent.
  int rows;  // That share a head of k in the usual sequence.
  bool lean = false;
  Extra extra = Extra::kNone;
  bool moved = false;
  bool lengths = false;
};

// The queries of a sequence that the tiles of rows are chosen for. The host cannot see how packed
// tokens are divided, and with batch_invariant it must not look.
int32_t usual_queries(const Problem& problem);

Structure structure_of(const Problem& problem);
Config config_of(const Structure& structure, const gpu::DeviceProperties& device);
gpu::Program program_of(const Config& config, const gpu::DeviceProperties& device);

// Every kernel without an Extra that a plan can ask for on such a device. Needs no GPU.
std::vector<Config> all_configs(const gpu::DeviceProperties& device);
// Some of those with one, the largest among them.
std::vector<Config> sample_extra_configs(const gpu::DeviceProperties& device);

}  // namespace fulmen::decode
