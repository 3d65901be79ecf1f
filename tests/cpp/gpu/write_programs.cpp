// Writes each GPU program as NAME.cu in the current folder, for clang-tidy and other tools to read.
#include <cstdlib>
#include <fstream>

#include "gpu/decode/programs.hpp"
#include "gpu/helper_programs.hpp"
#include "gpu/hopper/plan.hpp"
#include "gpu/hopper/wide.hpp"
#include "gpu/portable/plan.hpp"
#include "gpu/score_sum.hpp"

int main() {
  std::vector<fulmen::gpu::Program> programs = fulmen::hopper::all_programs();
  for (const auto& program : fulmen::hopper::sample_programs(false)) programs.push_back(program);
  programs.push_back(fulmen::hopper::sample_wide_programs().front());
  for (const auto& sized : fulmen::portable::all_programs({0, "", 8, 0, 1, 163 * 1024})) {
    programs.push_back(sized.program);
  }
  for (const auto& program : fulmen::hopper::sample_cache_programs(false))
    programs.push_back(program);
  const fulmen::portable::Options serving{.cache = fulmen::CacheKind::kEightBit, .looping = true};
  for (const auto& sized : fulmen::portable::all_programs({0, "", 8, 0, 1, 163 * 1024}, serving)) {
    if (sized.program.name.find("-bf16-d64-") != std::string::npos)
      programs.push_back(sized.program);
  }
  const fulmen::gpu::DeviceProperties hopper{0, "", 9, 0, 1, 227 * 1024};
  for (const auto& config : fulmen::decode::all_configs(hopper)) {
    programs.push_back(fulmen::decode::program_of(config, hopper));
  }
  for (const auto& config : fulmen::decode::sample_extra_configs(hopper)) {
    programs.push_back(fulmen::decode::program_of(config, hopper));
  }
  for (const auto& program : fulmen::gpu::sample_sum_programs("sm_80")) programs.push_back(program);
  for (const auto program :
       {fulmen::gpu::append_program, fulmen::gpu::copy_program, fulmen::gpu::masks_program,
        fulmen::gpu::rewrite_program, fulmen::gpu::rows_program}) {
    programs.push_back(program("sm_80"));
  }
  for (const fulmen::gpu::Program& program : programs) {
    if (!(std::ofstream(program.name + ".cu") << program.source)) return EXIT_FAILURE;
  }
  return EXIT_SUCCESS;
}
