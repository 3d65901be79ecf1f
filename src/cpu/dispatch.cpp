#include "cpu/dispatch.hpp"

#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

#include "problem/error.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace fulmen::cpu {

namespace plain {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}

namespace {

#ifdef __x86_64__
// Clang 14's __builtin_cpu_supports does not know F16C.
bool has_f16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}
#endif

std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c()) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      found.push_back(&avx512::kKernels);
    }
    found.push_back(&avx2::kKernels);
  }
#elif defined(__aarch64__)
  found.push_back(&neon::kKernels);
#endif
  found.push_back(&plain::kKernels);
  return found;
}

const std::vector<const Kernels*>& supported_kernels() {
  static const std::vector<const Kernels*> kSupported = detect();
  return kSupported;
}

}  // namespace

std::string supported_names() {
  std::string names;
  for (const Kernels* kernels : supported_kernels()) {
    names += names.empty() ? "" : ", ";
    names += kernels->name;
  }
  return names;
}

const Kernels& choose_kernels() {
  const char* setting = std::getenv("FULMEN_CPU_ISA");
  const std::string_view wanted = setting != nullptr ? setting : "";
  for (const Kernels* kernels : supported_kernels()) {
    if (wanted.empty() || wanted == kernels->name) return *kernels;
  }
  const bool known = wanted == "avx512" || wanted == "avx2" || wanted == "neon";
  fail(known ? FULMEN_UNSUPPORTED : FULMEN_INVALID_ARGUMENT, "FULMEN_CPU_ISA is \"", wanted,
       known ? "\", which this processor does not support" : "\", which is no instruction set",
       ". Unset it, or choose one of: ", supported_names());
}

}  // namespace fulmen::cpu
