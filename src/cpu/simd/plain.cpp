#include "cpu/simd/table.hpp"

#ifdef FULMEN_CPU_WIDE_PLAIN
#include "cpu/simd/pair_softmax.hpp"
#include "cpu/simd/tile_product.hpp"
#endif

namespace fulmen::cpu::plain {

#ifdef FULMEN_CPU_WIDE_PLAIN
constexpr Kernels kUnpaired = make_table("plain");
constexpr PairKernels kOnTiles = make_pair_table(multiply_tiles, TileUnit::hold);
extern constexpr Kernels kKernels = with_pairs(kUnpaired, "plain", kOnTiles);
#else
extern constexpr Kernels kKernels = make_table("plain");
#endif

}  // namespace fulmen::cpu::plain
