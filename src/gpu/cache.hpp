// Compiled kernels on disk. The cache only ever saves time: whatever goes wrong with it is a miss.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace fulmen::gpu {

// Any number of threads and processes may share a folder, and none waits for another. An entry is
// its contents followed by a checksum of key and contents, and appears by an atomic rename.
class DiskCache {
 public:
  // With an empty path, nothing is stored.
  explicit DiskCache(std::filesystem::path folder) : folder_(std::move(folder)) {}

  // FULMEN_CACHE_DIR, else $XDG_CACHE_HOME/fulmen, else ~/.cache/fulmen.
  static DiskCache from_environment();

  const std::filesystem::path& folder() const { return folder_; }

  // The folder, and whether it can be written, for people to read.
  std::string describe() const;

  std::optional<std::vector<char>> load(const std::string& key) const;

  // Returns whether the entry was written.
  bool store(const std::string& key, std::span<const char> contents) const;

 private:
  std::filesystem::path path_of(const std::string& key) const;

  std::filesystem::path folder_;
};

}  // namespace fulmen::gpu
