// Compiles a program with the host's g++, and loads it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "device/machine.h"

namespace emulator {

class Module;

struct Kernel {
  std::string name;
  const Entry* entry;
  const Module* module;
};

// It stays loaded as long as the process lives.
class Module {
 public:
  // `image` is what the emulator's NVRTC gives for a cubin. Throws with the compiler's messages.
  explicit Module(const char* image);
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;

  // Null if there is none.
  const Kernel* find(const std::string& name);

  // The lines of kernel source among these return addresses, as "ring.cuh:57 < forward.cuh:180".
  std::string describe(const std::vector<void*>& calls) const;

 private:
  std::string path_;
  void* library_ = nullptr;
  std::map<std::string, Kernel> kernels_;
};

}  // namespace emulator
