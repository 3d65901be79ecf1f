// SHA-256 (FIPS 180-4), which names and checks the entries of the kernel cache.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace fulmen::gpu {

constexpr size_t kSha256Digits = 64;

// In lower-case hexadecimal.
std::string sha256(std::string_view message);

}  // namespace fulmen::gpu
