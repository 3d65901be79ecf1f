#include "gpu/nvrtc.hpp"

#include <mutex>
#include <vector>

namespace fulmen::gpu {

void add_nvrtc_folder(const std::string& folder) {
  static std::mutex mutex;
  static std::vector<std::string> folders;
  const std::lock_guard lock(mutex);
  folders.push_back(folder);
}

}  // namespace fulmen::gpu
