// What the GPU runtime asks of the operating system.
#pragma once

#include <dlfcn.h>

#include <cstdlib>
#include <string>

namespace fulmen::gpu {

// Empty if the variable is not set, or the process runs with raised privileges.
inline std::string environment(const char* name) {
  const char* value = secure_getenv(name);
  return value == nullptr ? "" : value;
}

// Libraries are never closed.
inline void* open_library(const std::string& name, int flags = 0) {
  return dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL | flags);
}

// Why open_library() has just failed on this thread.
inline std::string loader_error() {
  const char* message = dlerror();
  return message == nullptr ? "the loader gave no reason" : message;
}

template <class Function>
bool find_symbol(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  return function != nullptr;
}

}  // namespace fulmen::gpu
