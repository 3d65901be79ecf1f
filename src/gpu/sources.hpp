// The files under kernels/, which the build embeds in the library.
#pragma once

#include <span>
#include <string_view>

namespace fulmen::gpu {

struct SourceFile {
  const char* path;  // Under kernels/.
  const char* text;
};

std::span<const SourceFile> embedded_sources();

// The SHA-256 of every path and text, in hexadecimal.
std::string_view embedded_sources_digest();

}  // namespace fulmen::gpu
