#include "cpu/dispatch.hpp"

#include <cerrno>
#include <cstdlib>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "problem/error.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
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
namespace avx512bf16 {
extern const PairKernels kOnVectors;
extern const PairKernels kOnTiles;
}  // namespace avx512bf16
namespace neon {
extern const Kernels kKernels;
}

namespace {

#ifdef __x86_64__
// Clang 14's __builtin_cpu_supports knows neither F16C nor AMX.
struct Cpuid {
  explicit Cpuid(unsigned leaf) { __get_cpuid_count(leaf, 0, &eax, &ebx, &ecx, &edx); }

  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
};

// For arch_prctl, from Linux 5.16 on.
constexpr int kGetSupportedState = 0x1021;
constexpr int kRequestState = 0x1023;
constexpr int kTileData = 18;

bool has_amx() {
  constexpr unsigned kTilesAndBf16 = 1U << 24 | 1U << 22;
  uint64_t states = 0;
  return (Cpuid(7).edx & kTilesAndBf16) == kTilesAndBf16 &&
         syscall(SYS_arch_prctl, kGetSupportedState, &states) == 0 &&
         (states >> kTileData & 1) != 0;
}

// On Intel's processors, a vector product in bf16 is slower than two in fp32.
void add_avx512(std::vector<const Kernels*>& found) {
  static const Kernels kOnVectors =
      with_pairs(avx512::kKernels, "avx512bf16", avx512bf16::kOnVectors);
  static const Kernels kOnTiles = with_pairs(avx512::kKernels, "amx", avx512bf16::kOnTiles);
  found.push_back(&avx512::kKernels);
  if (!__builtin_cpu_supports("avx512bf16")) return;
  found.insert(__builtin_cpu_is("amd") ? found.begin() : found.end(), &kOnVectors);
  if (has_amx()) found.insert(found.begin(), &kOnTiles);
}
#endif

// Linux lets a process use AMX once it has asked, unless a signal stack lacks room for the tiles.
// From then on it refuses such stacks, so only problems in bf16 ask. The first answer stands,
// which keeps both passes on one set. Returns 0 or an errno.
int enable([[maybe_unused]] const Kernels& kernels) {
#ifdef __x86_64__
  if (kernels.pairs == &avx512bf16::kOnTiles) {
    static const int kError = syscall(SYS_arch_prctl, kRequestState, kTileData) == 0 ? 0 : errno;
    return kError;
  }
#endif
  return 0;
}

std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      (Cpuid(1).ecx & bit_F16C) != 0) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      add_avx512(found);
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

const Kernels& choose_kernels(bool for_bf16) {
  const char* setting = std::getenv("FULMEN_CPU_ISA");
  const std::string_view wanted = setting != nullptr ? setting : "";
  for (const Kernels* kernels : supported_kernels()) {
    if (!wanted.empty() && wanted != kernels->name) continue;
    const int error = for_bf16 ? enable(*kernels) : 0;
    if (error == 0) return *kernels;
    if (wanted.empty()) continue;
    fail(FULMEN_UNSUPPORTED,
         "FULMEN_CPU_ISA is \"amx\", but Linux does not let this process use AMX: ",
         error == ENOSPC ? "a signal stack is too small for it"
                         : std::system_category().message(error));
  }
  const bool known = wanted == "amx" || wanted == "avx512bf16" || wanted == "avx512" ||
                     wanted == "avx2" || wanted == "neon";
  fail(known ? FULMEN_UNSUPPORTED : FULMEN_INVALID_ARGUMENT, "FULMEN_CPU_ISA is \"", wanted,
       known ? "\", which this processor does not support" : "\", which is no instruction set",
       ". Unset it, or choose one of: ", supported_names());
}

}  // namespace fulmen::cpu
