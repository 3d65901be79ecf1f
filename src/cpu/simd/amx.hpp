// AMX's instructions, or a model of them that traps where the processor would.
#pragma once

#include "cpu/kernels.hpp"
#include "cpu/simd/vector.hpp"

namespace fulmen::cpu::FULMEN_ISA {

constexpr int kTiles = 8;
constexpr int kTileRows = 16;

// The operand of LDTILECFG.
struct alignas(64) TileShapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

// multiply<c, a, b>() adds to tile c the product of tiles a and b, whose words are pairs of bf16.
#ifdef FULMEN_CPU_AVX512BF16

// GCC 12's intrinsics do not tell the compiler which memory they touch.
class TileUnit {
 public:
  FULMEN_INLINE explicit TileUnit(const TileShapes& shapes) {
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }
  FULMEN_INLINE ~TileUnit() { asm volatile("tilerelease"); }
  TileUnit(const TileUnit&) = delete;
  TileUnit& operator=(const TileUnit&) = delete;

  template <int kTile>
  FULMEN_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
  }
  template <int kTile>
  FULMEN_INLINE void load(Matrix from) {
    asm volatile("tileloadd (%1,%2,4), %%tmm%c0" ::"i"(kTile), "r"(from.data), "r"(from.pitch)
                 : "memory");
  }
  template <int kTile>
  FULMEN_INLINE void store(Matrix to) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,4)" ::"i"(kTile), "r"(to.data), "r"(to.pitch)
                 : "memory");
  }
  template <int kC, int kA, int kB>
  FULMEN_INLINE void multiply() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kC), "i"(kA), "i"(kB));
  }
};

#else

class TileUnit {
 public:
  explicit TileUnit(const TileShapes& shapes) : shapes_(shapes) {
    for (int tile = 0; tile < kTiles; ++tile) {
      require(shapes.rows[tile] <= kTileRows &&
              shapes.row_bytes[tile] == (shapes.rows[tile] == 0 ? 0 : sizeof(Floats)));
    }
  }

  template <int kTile>
  void zero() {
    for (int i = rows(kTile); i-- > 0;) tiles_[kTile][i] = Floats{};
  }
  template <int kTile>
  void load(Matrix from) {
    for (int i = rows(kTile); i-- > 0;) tiles_[kTile][i] = read(from.row(i));
  }
  template <int kTile>
  void store(Matrix to) {
    for (int i = rows(kTile); i-- > 0;) write(to.row(i), tiles_[kTile][i]);
  }
  template <int kC, int kA, int kB>
  void multiply() {
    static_assert(kC != kA && kC != kB && kA != kB);
    require(rows(kC) == rows(kA) && rows(kB) == kLanes);
    multiply(tiles_[kC], tiles_[kA], tiles_[kB], rows(kC));
  }

 private:
  static void require(bool holds) {
    if (!holds) __builtin_trap();
  }
  int rows(int tile) const {
    require(shapes_.rows[tile] > 0);
    return shapes_.rows[tile];
  }
  static Floats half(Floats pairs, int which) {
    const Words bits = bits_as<Words>(pairs) >> 16 * which << 16;
    return bits_as<Floats>((bits & 0x7f800000U) == 0 ? Words{} : bits);
  }
  // The two halves of the pairs are summed apart.
  static void multiply(Floats* c, const Floats* a, const Floats* b, int count) {
    Floats right[2][kLanes];
    for (int t = 0; t < 2 * kLanes; ++t) right[t % 2][t / 2] = half(b[t / 2], t % 2);
    for (int i = 0; i < count; ++i) {
      Floats sums[2]{};
      for (int which = 0; which < 2; ++which) {
        const Floats left = half(a[i], which);
        for (int t = 0; t < kLanes; ++t) sums[which] += left[t] * right[which][t];
      }
      c[i] += sums[0] + sums[1];
    }
  }

  TileShapes shapes_;
  Floats tiles_[kTiles][kTileRows]{};
};

#endif

}  // namespace fulmen::cpu::FULMEN_ISA
