// Loads a library as Paddle does, from the build folder or from FULMEN_PADDLE_LIBRARIES.
#pragma once

#include <dlfcn.h>

#include <cstdlib>
#include <stdexcept>
#include <string>

namespace fulmen::test {

// Paddle takes the types from the original's header. Here the arguments must have them exactly.
template <class Result, class... Arguments>
Result call_export(const std::string& file, const std::string& name, Arguments... arguments) {
  const char* folder = std::getenv("FULMEN_PADDLE_LIBRARIES");
  const std::string path = (folder == nullptr ? PADDLE_LIBRARIES : folder) + ("/" + file);
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  void* symbol = library == nullptr ? nullptr : dlsym(library, name.c_str());
  if (symbol == nullptr) throw std::runtime_error(dlerror());
  return reinterpret_cast<Result (*)(Arguments...)>(symbol)(arguments...);
}

}  // namespace fulmen::test
