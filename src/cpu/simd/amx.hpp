// AMX's instructions, or a model of them for tests on other processors.
#pragma once

#include "cpu/kernels.hpp"
#include "cpu/simd/vector.hpp"

namespace fulmen::cpu::FULMEN_ISA {

constexpr int kTiles = 8;
constexpr int kTileRows = 16;

// Every tile is kTileRows vectors. They can be used between hold(true) and hold(false).
// stream() is a load of what will not be read again soon.
// multiply<c, a, b>() adds to tile c the product of tiles a and b, whose words are pairs of bf16.
#ifdef FULMEN_CPU_AVX512BF16

// The operand of LDTILECFG.
struct alignas(64) TileShapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

// GCC 12's intrinsics do not tell the compiler which memory they touch.
class TileUnit {
 public:
  static void hold(bool is_held) {
    static constexpr TileShapes kShapes;
    if (is_held) {
      asm volatile("ldtilecfg %0" ::"m"(kShapes));
    } else {
      asm volatile("tilerelease");
    }
  }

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
  FULMEN_INLINE void stream(Matrix from) {
    asm volatile("tileloaddt1 (%1,%2,4), %%tmm%c0" ::"i"(kTile), "r"(from.data), "r"(from.pitch)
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

// Inlined, its vectors would take more of the stack than a task does.
class TileUnit {
 public:
  TileUnit() {
    if (!is_held_) __builtin_trap();
  }
  static void hold(bool is_held) { is_held_ = is_held; }

  template <int kTile>
  void zero() {
    for (Floats& row : tiles_[kTile]) row = Floats{};
  }
  template <int kTile>
  FULMEN_NOINLINE void load(Matrix from) {
    for (int i = 0; i < kTileRows; ++i) tiles_[kTile][i] = read(from.row(i));
  }
  template <int kTile>
  void stream(Matrix from) {
    load<kTile>(from);
  }
  template <int kTile>
  FULMEN_NOINLINE void store(Matrix to) {
    for (int i = 0; i < kTileRows; ++i) write(to.row(i), tiles_[kTile][i]);
  }
  template <int kC, int kA, int kB>
  void multiply() {
    static_assert(kC != kA && kC != kB && kA != kB);
    multiply(tiles_[kC], tiles_[kA], tiles_[kB]);
  }

 private:
  static Floats half(Floats pairs, int which) {
    const Words bits = bits_as<Words>(pairs) >> 16 * which << 16;
    return bits_as<Floats>((bits & 0x7f800000U) == 0 ? Words{} : bits);
  }
  // The two halves of the pairs are summed apart.
  static FULMEN_NOINLINE void multiply(Floats* c, const Floats* a, const Floats* b) {
    Floats right[2][kLanes];
    for (int t = 0; t < 2 * kLanes; ++t) right[t % 2][t / 2] = half(b[t / 2], t % 2);
    for (int i = 0; i < kTileRows; ++i) {
      Floats sums[2]{};
      for (int which = 0; which < 2; ++which) {
        const Floats left = half(a[i], which);
        for (int t = 0; t < kLanes; ++t) sums[which] += left[t] * right[which][t];
      }
      c[i] += sums[0] + sums[1];
    }
  }

  static inline thread_local bool is_held_ = false;
  static inline thread_local Floats tiles_[kTiles][kTileRows];
};

#endif

}  // namespace fulmen::cpu::FULMEN_ISA
