// The tensor cores, and the instructions that move their fragments.
#include <immintrin.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <tuple>

#include "runtime/grid.hpp"

namespace emulator {
namespace {

constexpr int kRows = 16;   // Of one warp.
constexpr int kDepth = 16;  // Of one instruction.
constexpr int kMostColumns = 256;

using Eight = __m256;
using Left = float[kRows][kDepth];

// A product of 8-bit elements takes two passes: over the even ones, and over the odd ones.
struct Reading {
  Format format;
  int pass = 0;
};

Eight widen_chunk(Reading reading, const void* chunk) {
  const auto [format, pass] = reading;
  if (format == Format::kE4m3) {
    Eight x{};
    for (int i = 0; i < 8; ++i) x[i] = from_e4m3(static_cast<const uint8_t*>(chunk)[2 * i + pass]);
    return x;
  }
  const __m128i bits = _mm_loadu_si128(static_cast<const __m128i*>(chunk));
  if (format == Format::kFloat16) return _mm256_cvtph_ps(bits);
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
}

// d += a b, where the rows of b and d have `columns` values, a multiple of 8.
void multiply(const Left& a, const float* b, float* d, ptrdiff_t columns) {
  for (int column = 0; column < columns; column += 8) {
    for (int first = 0; first < kRows; first += 8) {
      Eight sums[8] = {};
      for (int k = 0; k < kDepth; ++k) {
        const Eight right = _mm256_loadu_ps(b + k * columns + column);
#pragma GCC unroll 8
        for (int i = 0; i < 8; ++i) sums[i] += a[first + i][k] * right;
      }
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        float* to = d + (first + i) * columns + column;
        _mm256_storeu_ps(to, _mm256_loadu_ps(to) + sums[i]);
      }
    }
  }
}

// Where a lane's register i lies in a warp's accumulator.
int place_in_accumulator(int lane, int i, int columns) {
  return (lane / 4 + i / 2 % 2 * 8) * columns + i / 4 * 8 + lane % 4 * 2 + i % 2;
}

void unpack_left(Reading reading, int lane, const uint32_t* registers, Left& a) {
  const Eight values = widen_chunk(reading, registers);
  for (int i = 0; i < 8; ++i) (&a[0][0])[place_in_accumulator(lane, i, kDepth)] = values[i];
}

// Reads `count` rows of A or columns of B from `first` on, into to[n * n_stride + k * k_stride].
// Adds the addresses of its chunks to `chunks`.
void read_operand(const GroupProduct& product, int pass, uint64_t descriptor, int first, int count,
                  float* to, int n_stride, int k_stride, std::vector<uint32_t>& chunks) {
  constexpr uint32_t kRowBytes = 128;
  const auto field = [&](int bit) {
    return static_cast<uint32_t>(descriptor >> bit & 0x3fff) * 16;
  };
  const uint32_t start = field(0);
  const uint32_t slab_bytes = field(16);
  const uint32_t group_bytes = field(32);
  if ((descriptor & 0xffffc000c000c000) != uint64_t{1} << 62) {
    fault("the wgmma descriptor ", Hex{descriptor}, " has stray bits, or no 128-byte swizzle");
  }
  const auto read = [&](int row, uint32_t byte) {
    chunks.push_back(swizzle(start + row / 8 * group_bytes + row % 8 * kRowBytes + byte));
    return widen_chunk({product.format, pass},
                       self->block->shared.begin_async_read("a wgmma", chunks.back()));
  };
  for (int n = 0; n < count; n += product.transposed ? 8 : 1) {
    for (int k = 0; k < kDepth; k += product.transposed ? 1 : 8) {
      const int at = first + n;
      const Eight x =
          product.transposed ? read(k, at / 64 * slab_bytes + at % 64 * 2) : read(at, k * 2);
      const int step = product.transposed ? n_stride : k_stride;
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) to[n * n_stride + k * k_stride + i * step] = x[i];
    }
  }
}

// Calls visit(register, value) for each element.
template <class Visit>
void for_each_register(HiddenAccumulator& d, Visit visit) {
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < d.columns / 2; ++i) {
      visit(d.registers[lane][i], d.values[place_in_accumulator(lane, i, d.columns)]);
    }
  }
}

// A warp computes its own 16 rows at once, from what shared memory holds now. It holds on to that
// memory, and keeps the result from its registers, until it waits for the product.
template <class OperandsOf>
void issue(OperandsOf operands_of) {
  Warp& warp = *self->warp;
  const GroupProduct& product = operands_of(0);
  if (!warp.is_fenced) fault("a wgmma has no fence_mma() between it and the last wait");
  HiddenAccumulator& d = warp.accumulators[product.d];
  for (int lane = 0; lane < kLanes; ++lane) {
    const GroupProduct& mine = operands_of(lane);
    if (mine.a != product.a || mine.b != product.b) fault("a wgmma's descriptors differ by lane");
    d.registers[lane] = mine.d;
  }
  if (d.unfinished++ == 0) {
    d.columns = product.columns;
    d.values.resize(size_t{kRows} * d.columns);
    for_each_register(d, [](float& held, float& value) { value = std::exchange(held, NAN); });
  }
  if (d.columns != product.columns) fault("two unfinished wgmmas of different widths overlap");
  if (!product.adds) std::ranges::fill(d.values, 0.0F);

  std::vector<uint32_t> chunks;
  chunks.reserve(size_t{2} * (kRows + d.columns));
  for (int pass = 0; pass < (product.format == Format::kE4m3 ? 2 : 1); ++pass) {
    Left a;
    if (product.a_registers == nullptr) {
      const int first_row = static_cast<int>(self->index / kLanes % 4 * kRows);
      read_operand(product, pass, product.a, first_row, kRows, a[0], kDepth, 1, chunks);
    }
    for (int lane = 0; product.a_registers != nullptr && lane < kLanes; ++lane) {
      unpack_left({product.format, pass}, lane, operands_of(lane).a_registers, a);
    }
    static std::array<float, size_t{kDepth} * kMostColumns> b;
    read_operand(product, pass, product.b, 0, d.columns, b.data(), 1, d.columns, chunks);
    multiply(a, b.data(), d.values.data(), d.columns);
  }
  if (product.format == Format::kE4m3) {
    for (float& sum : d.values) sum = std::bit_cast<float>(std::bit_cast<uint32_t>(sum) & ~0x3ffU);
  }

  warp.products.add([&d, chunks = std::move(chunks)] {
    for (const uint32_t chunk : chunks) self->block->shared.end_async_read(chunk);
    if (--d.unfinished != 0) return;
    for_each_register(d, [](float& held, float value) { held = value; });
    self->warp->accumulators.erase(+d.registers[0]);
  });
}

}  // namespace

uint32_t pack(Format format, float low, float high) {
  const auto narrow = [&](float x) -> uint32_t {
    if (std::isnan(x)) return 0x7fff;
    if (format == Format::kFloat16) return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT);
    const auto bits = std::bit_cast<uint32_t>(x);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return narrow(low) | narrow(high) << 16;
}

float from_e4m3(uint8_t code) {
  static const auto kValues = [] {
    std::array<float, 256> values{};
    for (int i = 0; i < 256; ++i) {
      const int exponent = i / 8 % 16;
      const auto digits = static_cast<float>(exponent == 0 ? i % 8 * 2 : i % 8 + 8);
      values.at(i) = i % 128 == 127 ? NAN : std::ldexp(i < 128 ? digits : -digits, exponent - 10);
    }
    return values;
  }();
  return kValues.at(code);
}

uint32_t to_e4m3(float x) {
  if (std::isnan(x)) return 0x7f;
  const float size = std::min(std::abs(x), 448.0F);
  const int exponent = size < 0x1p-6F ? -6 : std::ilogb(size);
  const auto digits = static_cast<int>(std::nearbyint(std::ldexp(size, 3 - exponent)));
  return (std::signbit(x) ? 0x80 : 0) | ((exponent + 6) * 8 + digits);
}

float widen(Format format, uint16_t bits) {
  return format == Format::kFloat16 ? _cvtsh_ss(bits) : std::bit_cast<float>(uint32_t{bits} << 16);
}

void store_matrices(uint32_t row, const uint32_t* x) {
  together("stmatrix", std::pair(row, x), [](auto operands_of) {
    for (int lane = 0; lane < kLanes; ++lane) {
      char* to = self->block->shared.write("stmatrix", operands_of(lane).first, kChunkBytes,
                                           kChunkBytes, SharedMemory::Proxy::kGeneric);
      for (int pair = 0; pair < 4; ++pair, to += 4) {
        std::memcpy(to, &operands_of(lane % 8 * 4 + pair).second[lane / 8], 4);
      }
    }
  });
}

void load_matrices(uint32_t* x, uint32_t row, bool transposed) {
  together("ldmatrix", std::pair(row, x), [&](auto operands_of) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      uint16_t stored[8][8];
      for (int i = 0; i < 8; ++i) {
        const uint32_t from = operands_of(8 * matrix + i).first;
        std::memcpy(stored[i],
                    self->block->shared.check("ldmatrix", from, kChunkBytes, kChunkBytes),
                    kChunkBytes);
      }
      for (int lane = 0; lane < kLanes; ++lane) {
        const auto at = [&](int column) -> uint32_t {
          return transposed ? stored[column][lane / 4] : stored[lane / 4][column];
        };
        operands_of(lane).second[matrix] = at(lane % 4 * 2) | at(lane % 4 * 2 + 1) << 16;
      }
    }
  });
}

void warp_product(Format format, float* d, const uint32_t* a, const uint32_t* b) {
  together("mma.sync", std::tuple(d, a, b), [&](auto operands_of) {
    Left left;
    float right[kDepth][8];
    float sums[kRows * 8];
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto [own_d, own_a, own_b] = operands_of(lane);
      unpack_left({format}, lane, own_a, left);
      for (int i = 0; i < 4; ++i) {
        sums[place_in_accumulator(lane, i, 8)] = own_d[i];
        right[lane % 4 * 2 + i % 2 + i / 2 * 8][lane / 4] =
            widen(format, own_b[i / 2] >> i % 2 * 16);
      }
    }
    multiply(left, right[0], sums, 8);
    for (int lane = 0; lane < kLanes; ++lane) {
      float* own_d = std::get<0>(operands_of(lane));
      for (int i = 0; i < 4; ++i) own_d[i] = sums[place_in_accumulator(lane, i, 8)];
    }
  });
}

void fence_products() {
  together("wgmma.fence", 0, [](auto /*operands_of*/) { self->warp->is_fenced = true; });
}

void start_product(const GroupProduct& product) {
  together("wgmma", product, [](auto operands_of) { issue(operands_of); });
}

void commit_products() {
  together("wgmma.commit_group", 0, [](auto /*operands_of*/) { self->warp->products.commit(); });
}

// Others get time to run first, while the products still hold their memory.
void wait_for_products(int pending) {
  yield();
  together("wgmma.wait_group", 0, [&](auto /*operands_of*/) {
    self->warp->products.wait(pending);
    self->warp->is_fenced = false;
  });
}

}  // namespace emulator
