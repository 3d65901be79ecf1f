// Turns the embedded kernel sources into machine code, with NVRTC.
#pragma once

#include <string>
#include <vector>

namespace fulmen::gpu {

// One translation unit. No text of a caller's ever reaches it.
struct Program {
  std::string name;    // For people, as "forward-bf16-d128".
  std::string source;  // Defines a configuration and includes files by their path under kernels/.
  std::string arch;    // As "sm_90a".
};

struct Compiled {
  std::vector<char> cubin;
  std::string log;  // With ptxas's report of registers, spills and lost performance.
};

// Always runs NVRTC. Needs no GPU and no driver.
Compiled compile(const Program& program);

// The cubin from the disk cache, or else compiled and stored there.
std::vector<char> cached_cubin(const Program& program);

// The same, for the sake of later processes. It fails if the cache cannot be written.
void store_cubin(const Program& program);

}  // namespace fulmen::gpu
