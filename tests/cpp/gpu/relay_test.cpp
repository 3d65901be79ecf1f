// Items that the e4m3 forward kernel hands from one block to another. The conformance suite's
// problems are too small for that.
#include <gmock/gmock.h>

#include "conformance/check.hpp"
#include "conformance/gpu.hpp"
#include "gpu/device.hpp"

namespace fulmen::gpu_test {
namespace {

using conformance::Attention;

// Three blocks take four items, or seven. The last tile of keys is short.
TEST(Relays, ItemsThatDoNotDivideByTheBlocksMatchTheReference) {
  for (const auto& [heads, queries] : {std::pair{2, 140}, {7, 20}}) {
    const conformance::Case c{
        .dtype = FULMEN_FLOAT8_E4M3,
        .queries = queries,
        .keys = 1600,
        .heads = heads,
        .qk_dim = 128,
        .v_dim = 128,
        .from_lse = true,
        .saved = conformance::Saved::kWhatBackwardReads,
        .forward_only = true,
        .free_multiprocessors = gpu::device_properties(0).multiprocessors - 3};
    const auto run = [](Attention& attention, fulmen_pass pass) {
      std::string kernel = run_on_gpu(attention, pass);
      EXPECT_THAT(kernel, testing::HasSubstr("e4m3"));
      return kernel;
    };
    EXPECT_NO_THROW(check_case(c, true, run)) << heads;
  }
}

}  // namespace
}  // namespace fulmen::gpu_test
