// The keywords and built-ins of CUDA C++ that the kernels use outside ptx/. It comes before every
// program.
#pragma once

#include "machine.h"

// NOLINTBEGIN(bugprone-reserved-identifier)

// runtime/compiler.cpp finds the kernels by this mark, and puts an Entry beside each.
#define __global__ EMULATED_KERNEL
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// "Used", or the compiler would take a variable that is never written for zero.
#define __shared__ static __attribute__((used))

#define threadIdx (::emulator::position.thread)
#define blockIdx (::emulator::position.block)
#define blockDim (::emulator::position.threads)
#define gridDim (::emulator::position.blocks)

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

#define fabsf(x) __builtin_fabsf(x)
#define fmaf(a, b, c) __builtin_fmaf(a, b, c)
#define __uint_as_float(x) __builtin_bit_cast(float, static_cast<uint32_t>(x))
#define __float_as_uint(x) __builtin_bit_cast(uint32_t, static_cast<float>(x))
#define __clz(x) ((x) == 0 ? 32 : __builtin_clz(x))
#define __ffs(x) __builtin_ffs(x)
#define __popc(x) __builtin_popcount(x)
#define fmaxf(a, b) ::emulator::larger(a, b)
#define __syncthreads() ::emulator::meet(0, ::emulator::kWholeBlock, true)

// The linker defines these.
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], __bss_start[], _end[];

// NOLINTEND(bugprone-reserved-identifier)

namespace emulator {

inline float larger(float a, float b) { return a > b || __builtin_isnan(b) ? a : b; }

template <auto kKernel, class Parameters>
constexpr Entry entry_of(void (* /*kernel*/)(Parameters)) {
  return {[](const void* parameters) __attribute__((no_sanitize("kernel-address"))){
      kKernel(*static_cast<const Parameters*>(parameters));
}
, __ehdr_start, __bss_start, _end
};  // namespace emulator
}

}  // namespace emulator
