#include "gpu/cache.hpp"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <random>
#include <string_view>

#include "gpu/sha256.hpp"
#include "gpu/system.hpp"
#include "problem/error.hpp"

namespace fulmen::gpu {
namespace {

namespace fs = std::filesystem;

constexpr uintmax_t kLargestEntryBytes = uintmax_t{1} << 28;
constexpr const char* kPartialExtension = ".fulmen-partial";

std::string checksum(const std::string& key, std::span<const char> contents) {
  return sha256(concat(key, '\0', std::string_view(contents.data(), contents.size())));
}

// Process ids would not do: containers that share a folder often have the same one.
std::string unique_suffix() {
  std::random_device random;
  return concat(".", std::hex, random(), "-", random(), kPartialExtension);
}

// There is no fsync: the checksum catches an entry that a power cut has left incomplete.
bool write_new_file(const fs::path& path, std::span<const char> contents, const std::string& tail) {
  std::FILE* file = std::fopen(path.c_str(), "wbxe");
  if (file == nullptr) return false;
  const bool written = std::fwrite(contents.data(), 1, contents.size(), file) == contents.size() &&
                       std::fwrite(tail.data(), 1, tail.size(), file) == tail.size();
  return std::fclose(file) == 0 && written;
}

// Removes what killed writers have left. A live writer needs far less than the hour.
void remove_abandoned_files(const fs::path& folder) {
  const auto cutoff = fs::file_time_type::clock::now() - std::chrono::hours(1);
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    std::error_code gone;
    if (entry->path().extension() == kPartialExtension && entry->last_write_time(gone) < cutoff) {
      fs::remove(entry->path(), gone);
    }
  }
}

// Whether the folder can be written, or else created.
bool is_writable(const fs::path& folder) {
  std::error_code error;
  fs::path nearest = fs::absolute(folder, error);
  while (!fs::exists(nearest, error) && nearest.has_relative_path())
    nearest = nearest.parent_path();
  return fs::is_directory(nearest, error) && access(nearest.c_str(), W_OK | X_OK) == 0;
}

}  // namespace

DiskCache DiskCache::from_environment() {
  if (const fs::path own = environment("FULMEN_CACHE_DIR"); !own.empty()) return DiskCache(own);
  // The XDG specification has relative paths ignored.
  if (const fs::path xdg = environment("XDG_CACHE_HOME"); xdg.is_absolute()) {
    return DiskCache(xdg / "fulmen");
  }
  // A home that does not exist, as a service account's, is not ours to create.
  const fs::path home = environment("HOME");
  std::error_code error;
  return DiskCache(fs::is_directory(home, error) ? home / ".cache" / "fulmen" : fs::path());
}

std::string DiskCache::describe() const {
  constexpr const char* kAdvice = "so each process compiles anew; set FULMEN_CACHE_DIR";
  if (folder_.empty()) return concat("none; there is no home folder, ", kAdvice);
  if (!is_writable(folder_)) return concat(folder_.string(), " (not writable, ", kAdvice, ")");
  return folder_;
}

std::optional<std::vector<char>> DiskCache::load(const std::string& key) const {
  if (folder_.empty()) return std::nullopt;
  const fs::path path = path_of(key);
  std::error_code error;
  const uintmax_t bytes = fs::file_size(path, error);
  if (error || bytes < kSha256Digits || bytes > kLargestEntryBytes) return std::nullopt;

  std::vector<char> contents(bytes - kSha256Digits);
  std::string stored(kSha256Digits, '\0');
  std::ifstream file(path, std::ios::binary);
  file.read(contents.data(), std::ssize(contents)).read(stored.data(), std::ssize(stored));
  if (!file || stored != checksum(key, contents)) return std::nullopt;
  return contents;
}

bool DiskCache::store(const std::string& key, std::span<const char> contents) const {
  if (folder_.empty()) return false;
  std::error_code ignored;
  fs::create_directories(folder_, ignored);
  remove_abandoned_files(folder_);

  const fs::path path = path_of(key);
  const fs::path partial = path.string() + unique_suffix();
  const bool stored = write_new_file(partial, contents, checksum(key, contents)) &&
                      std::rename(partial.c_str(), path.c_str()) == 0;
  if (!stored) fs::remove(partial, ignored);
  return stored;
}

// The checksum covers the exact key, so two keys that share a name only displace each other.
fs::path DiskCache::path_of(const std::string& key) const {
  std::string name = key;
  const auto is_unsafe = [](char c) {
    return (c < 'a' || c > 'z') && (c < 'A' || c > 'Z') && (c < '0' || c > '9') && c != '-';
  };
  std::ranges::replace_if(name, is_unsafe, '_');
  return folder_ / (name + ".cubin");
}

}  // namespace fulmen::gpu
