// A stand-in for NVRTC of release STAND_IN_MAJOR.0, for the tests of the search. Like the real one,
// it compiles only if it can open its builtins by their bare name.
#include <dlfcn.h>

#include <string>

#pragma GCC visibility push(default)
extern "C" {

int nvrtcVersion(int* major, int* minor) {
  *major = STAND_IN_MAJOR;
  *minor = 0;
  return 0;
}

int nvrtcCompileProgram() {
  const std::string builtins = "libnvrtc-builtins.so." + std::to_string(STAND_IN_MAJOR) + ".0";
  return dlopen(builtins.c_str(), RTLD_NOW | RTLD_NOLOAD) == nullptr ? 7 : 0;
}

const char* nvrtcGetErrorString() { return "the builtins were not found"; }

// The log is empty, and the cubin is left as the zeros that it starts with.
int nvrtcCreateProgram() { return 0; }
int nvrtcDestroyProgram() { return 0; }
int nvrtcGetProgramLogSize() { return 0; }
int nvrtcGetProgramLog() { return 0; }
int nvrtcGetCUBINSize(void* /*program*/, size_t* bytes) {
  *bytes = 64;
  return 0;
}
int nvrtcGetCUBIN() { return 0; }
}
#pragma GCC visibility pop
