// Finds and loads NVRTC.
#pragma once

#include <string>

namespace fulmen::gpu {

void add_nvrtc_folder(const std::string& folder);

}  // namespace fulmen::gpu
