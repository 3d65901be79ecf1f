// The emulator's "cubin" is only the sources, which its driver compiles when it loads them. So the
// library's cache of cubins cannot go stale when the emulator changes.
#pragma once

#include <string_view>

namespace emulator {

// An image is a list of null-terminated strings: this one, then each file's path and text, and an
// empty one.
constexpr std::string_view kImageMark = "sources for the emulator";
constexpr const char* kProgramPath = "program.cu";

}  // namespace emulator
