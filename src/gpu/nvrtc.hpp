// Finds and loads NVRTC.
#pragma once

#include <string>

#include "gpu/cuda_api.hpp"

namespace fulmen::gpu {

struct Nvrtc : cu::NvrtcFunctions {
  int major = 0;
  int minor = 0;
  std::string path;
  std::string build;  // Differs between patch releases, which report the same version.
};

// Loads NVRTC at first use. Throws FULMEN_UNAVAILABLE, saying what to install, and then searches
// anew at the next call.
const Nvrtc& nvrtc();

// Refuses a new folder once NVRTC is loaded.
void add_nvrtc_folder(const std::string& folder);

}  // namespace fulmen::gpu
