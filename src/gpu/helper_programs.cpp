#include "gpu/helper_programs.hpp"

#include "common/utility_parameters.h"
#include "gpu/features.hpp"
#include "problem/error.hpp"

namespace fulmen::gpu {

std::string arch_of(const DeviceProperties& device) {
  return concat("sm_", device.major, device.minor, device.major == 9 ? "a" : "");
}

Program utility_program(const std::string& arch) {
  return {"utility", "#include \"common/utility.cuh\"\n", arch};
}

Program copy_program(const std::string& arch) {
  return {"copy", "#include \"common/copy.cuh\"\n", arch};
}

Program append_program(const std::string& arch) {
  return {"append", "#include \"common/append.cuh\"\n", arch};
}

Program rewrite_program(const std::string& arch) {
  return {"rewrite", "#include \"common/rewrite.cuh\"\n", arch};
}

Program masks_program(const std::string& arch) {
  return {"masks", "#include \"common/build_tile_map.cuh\"\n#include \"common/pack_bits.cuh\"\n",
          arch};
}

Program rows_program(const std::string& arch) {
  return {"rows", "#include \"sums/rows.cuh\"\n", arch};
}

Program helper_for(const Problem& problem, Program (*helper)(const std::string& arch),
                   const DeviceProperties& device) {
  Program program = helper(arch_of(device));
  program.source.insert(0, preamble_of(problem.has_entry_lengths()));
  if (problem.has_entry_lengths()) program.name += "-lengths";
  return program;
}

bool has_scores(const Problem& p) {
  return p.sequences > 0 && p.heads > 0 && p.queries > 0 && p.keys > 0;
}

uint32_t countable(std::initializer_list<int64_t> factors, const char* things) {
  constexpr int64_t kLimit = int64_t{1} << 30;
  int64_t count = 1;
  for (const int64_t factor : factors) count = lesser(count * factor, kLimit + 1);
  if (count > kLimit) {
    fail(FULMEN_UNSUPPORTED, "the problem has more than 2^30 ", things,
         ", over all its sequences and heads. Split the batch");
  }
  return count;
}

uint32_t utility_blocks(const DeviceProperties& device, int64_t threads) {
  // Several waves, so that the last is a small share whatever a kernel's occupancy.
  const int64_t most = int64_t{device.multiprocessors} * 48;
  return clamp<int64_t>(ceil_div<int64_t>(threads, kUtilityThreads), 1, most);
}

}  // namespace fulmen::gpu
