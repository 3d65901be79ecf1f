// Writes each GPU program as NAME.cu in the current folder, for clang-tidy and other tools to read.
#include <cstdlib>
#include <fstream>

#include "gpu/hopper/plan.hpp"

int main() {
  for (const fulmen::gpu::Program& program : fulmen::hopper::all_programs()) {
    if (!(std::ofstream(program.name + ".cu") << program.source)) return EXIT_FAILURE;
  }
  return EXIT_SUCCESS;
}
