// The emulator's libnvrtc.so.13. It only bundles the sources: see image.hpp.
#include <algorithm>
#include <cstdlib>
#include <string>
#include <string_view>

#include "runtime/image.hpp"

namespace {

struct Program {
  void add(const std::string& path, const std::string& text) {
    image.append(path + '\0').append(text + '\0');
  }

  std::string source;
  std::string image = std::string(emulator::kImageMark) + '\0';
};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int nvrtcVersion(int* major, int* minor) {
  *major = 13;
  *minor = 0;
  return 0;
}

const char* nvrtcGetErrorString(int /*error*/) { return "no -arch=sm_NN among the options"; }

int nvrtcCreateProgram(Program** program, const char* source, const char* /*name*/, int headers,
                       const char* const* texts, const char* const* paths) {
  *program = new Program{source};
  for (int i = 0; i < headers; ++i) (*program)->add(paths[i], texts[i]);
  return 0;
}

int nvrtcDestroyProgram(Program** program) {
  delete *program;
  return 0;
}

int nvrtcCompileProgram(Program* program, int count, const char* const* options) {
  constexpr std::string_view kArch = "-arch=sm_";
  constexpr int kInvalidOption = 5;
  for (int i = 0; i < count; ++i) {
    if (!std::string_view(options[i]).starts_with(kArch)) continue;
    const std::string arch = std::to_string(10 * std::atoi(options[i] + kArch.size()));
    program->add(emulator::kProgramPath,
                 "#define __CUDA_ARCH__ " + arch + "\n#line 1\n" + program->source);
    program->image += '\0';
    return 0;
  }
  return kInvalidOption;
}

int nvrtcGetProgramLogSize(Program* /*program*/, size_t* bytes) {
  *bytes = 1;
  return 0;
}

int nvrtcGetProgramLog(Program* /*program*/, char* log) {
  *log = '\0';
  return 0;
}

int nvrtcGetCUBINSize(Program* program, size_t* bytes) {
  *bytes = program->image.size();
  return 0;
}

int nvrtcGetCUBIN(Program* program, char* cubin) {
  std::ranges::copy(program->image, cubin);
  return 0;
}
}
#pragma GCC visibility pop
