#include "gpu/cache.hpp"

#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <fstream>

#include "gpu/sha256.hpp"
#include "gpu/support.hpp"

namespace fulmen::test {
namespace {

namespace fs = std::filesystem;
using gpu::DiskCache;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

// The examples of FIPS 180-4. The padding of the third needs a block of its own.
TEST(Sha256, MatchesTheStandard) {
  EXPECT_EQ(gpu::sha256(""), "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
  EXPECT_EQ(gpu::sha256("abc"), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  EXPECT_EQ(gpu::sha256("abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq"),
            "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1");
  EXPECT_EQ(gpu::sha256(std::string(1'000'000, 'a')),
            "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0");
}

// The child's exit code is 0 if `body` returns true.
template <class Body>
pid_t start_child(const Body& body) {
  const pid_t child = fork();
  if (child == 0) _exit(body() ? 0 : 1);
  return child;
}

int wait_for(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

// Past this size a write raises SIGXFSZ, or fails as on a full disk if that is handled.
void limit_file_size(rlim_t bytes, void (*handler)(int)) {
  const rlimit limit{bytes, bytes};
  setrlimit(RLIMIT_FSIZE, &limit);
  std::signal(SIGXFSZ, handler);
}

class Cache : public testing::Test {
 protected:
  ScratchCache scratch_;
  DiskCache cache_ = DiskCache::from_environment();
  std::vector<char> contents_ = std::vector<char>(100'000, 'x');
};

TEST_F(Cache, ReturnsWhatWasStoredUnderTheSameKey) {
  EXPECT_FALSE(cache_.load("key"));
  ASSERT_TRUE(cache_.store("key", contents_));
  EXPECT_EQ(cache_.load("key"), contents_);
  EXPECT_FALSE(cache_.load("other"));
  EXPECT_THAT(scratch_.files(), SizeIs(1));
}

TEST_F(Cache, AKeyCannotLeaveTheFolder) {
  const DiskCache inner(scratch_.path() / "inner");
  ASSERT_TRUE(inner.store("../key", contents_));
  EXPECT_THAT(scratch_.files(), testing::ElementsAre(inner.folder()));
  EXPECT_FALSE(inner.load("___key"));
}

TEST_F(Cache, ADamagedEntryIsAMissAndIsReplaced) {
  ASSERT_TRUE(cache_.store("key", contents_));
  const fs::path entry = scratch_.files().at(0);
  const auto bytes = static_cast<std::streamoff>(fs::file_size(entry));
  const auto expect_miss_then_repair = [&] {
    EXPECT_FALSE(cache_.load("key"));
    EXPECT_TRUE(cache_.store("key", contents_));
    EXPECT_EQ(cache_.load("key"), contents_);
  };
  for (const std::streamoff at : {std::streamoff{0}, bytes / 2, bytes - 1}) {
    std::fstream(entry).seekp(at).put('!');
    expect_miss_then_repair();
  }
  for (const std::streamoff size : {std::streamoff{0}, bytes - 1, bytes + 1}) {
    fs::resize_file(entry, size);
    expect_miss_then_repair();
  }
}

TEST_F(Cache, AFolderInAnEntrysPlaceIsAMiss) {
  fs::create_directory(scratch_.path() / "key.cubin");
  EXPECT_FALSE(cache_.store("key", contents_));
  EXPECT_FALSE(cache_.load("key"));
  EXPECT_THAT(scratch_.files(), SizeIs(1));
}

TEST_F(Cache, ReadersSeeOnlyWholeEntriesWhileOtherProcessesWrite) {
  ASSERT_TRUE(cache_.store("key", contents_));
  std::vector<pid_t> children;
  for (const char letter : {'a', 'b', 'c', 'd'}) {
    children.push_back(start_child([&] {
      const std::vector<char> own(contents_.size(), letter);
      for (int round = 0; round < 50; ++round) {
        if (!cache_.store("key", own)) return false;
        const auto seen = cache_.load("key");
        if (!seen || *seen != std::vector<char>(own.size(), seen->front())) return false;
      }
      return true;
    }));
  }
  for (const pid_t child : children) EXPECT_EQ(wait_for(child), 0);
  EXPECT_THAT(scratch_.files(), SizeIs(1));
}

TEST_F(Cache, AKillInMidWriteHarmsNoEntryAndIsSweptUpLater) {
  ASSERT_TRUE(cache_.store("key", contents_));
  const int status = wait_for(start_child([&] {
    limit_file_size(contents_.size() / 2, [](int) { raise(SIGKILL); });
    return cache_.store("key", std::vector<char>(contents_.size(), 'y'));
  }));
  ASSERT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
  EXPECT_EQ(cache_.load("key"), contents_);

  ASSERT_TRUE(cache_.store("second", contents_));
  EXPECT_THAT(scratch_.files(), SizeIs(3)) << "A recent partial file may have a live writer.";
  for (const fs::path& file : scratch_.files()) {
    fs::last_write_time(file, fs::last_write_time(file) - std::chrono::hours(2));
  }
  ASSERT_TRUE(cache_.store("second", contents_));
  EXPECT_THAT(scratch_.files(), SizeIs(2));
  EXPECT_EQ(cache_.load("key"), contents_);
}

TEST_F(Cache, AFullDiskLeavesNothingBehind) {
  const pid_t child = start_child([&] {
    limit_file_size(contents_.size() / 2, SIG_IGN);
    return !cache_.store("key", contents_);
  });
  EXPECT_EQ(wait_for(child), 0);
  EXPECT_THAT(scratch_.files(), IsEmpty());
}

TEST_F(Cache, AReadOnlyFolderIsStillRead) {
  constexpr uid_t kNobody = 65534;
  ASSERT_TRUE(cache_.store("key", contents_));
  fs::permissions(scratch_.files().at(0), fs::perms{0444});
  fs::permissions(scratch_.path(), fs::perms{0555});
  const pid_t child = start_child([&] {
    // Permissions do not bind root.
    if (getuid() == 0 && setuid(kNobody) != 0) return false;
    const DiskCache below(scratch_.path() / ".cache" / "fulmen");
    return cache_.load("key") == contents_ && !cache_.store("other", contents_) &&
           !below.store("key", contents_) &&
           below.describe().find("not writable") != std::string::npos;
  });
  EXPECT_EQ(wait_for(child), 0);
  fs::permissions(scratch_.path(), fs::perms::owner_all);
  EXPECT_THAT(scratch_.files(), SizeIs(1));
}

TEST_F(Cache, TheEnvironmentChoosesTheFolder) {
  const auto folder = [] { return DiskCache::from_environment().folder(); };
  const ScopedVariable home("HOME", scratch_.path());
  const ScopedVariable xdg("XDG_CACHE_HOME", scratch_.path() / "xdg");
  EXPECT_EQ(folder(), scratch_.path());
  const ScopedVariable no_override("FULMEN_CACHE_DIR", "");
  EXPECT_EQ(folder(), scratch_.path() / "xdg/fulmen");
  const ScopedVariable relative_xdg("XDG_CACHE_HOME", "xdg");
  EXPECT_EQ(folder(), scratch_.path() / ".cache/fulmen");
}

TEST_F(Cache, KernelsCompileWithoutAHome) {
  const ScopedVariable no_override("FULMEN_CACHE_DIR", std::nullopt);
  const ScopedVariable no_xdg("XDG_CACHE_HOME", std::nullopt);
  for (const auto& value : {std::optional<std::string>(), {scratch_.path() / "missing"}}) {
    const ScopedVariable home("HOME", value);
    EXPECT_THAT(gpu::cached_cubin(small_program()), testing::Not(IsEmpty()));
    EXPECT_THAT(DiskCache::from_environment().describe(), HasSubstr("set FULMEN_CACHE_DIR"));
  }
  EXPECT_THAT(scratch_.files(), IsEmpty());
}

TEST_F(Cache, KernelsCompileWhereTheFolderCannotBeCreated) {
  std::ofstream(scratch_.path() / "file").put('x');
  const ScopedVariable below_a_file("FULMEN_CACHE_DIR", scratch_.path() / "file" / "cache");
  EXPECT_THAT(gpu::cached_cubin(small_program()), testing::Not(IsEmpty()));
  EXPECT_THAT(DiskCache::from_environment().describe(), HasSubstr("not writable"));
}

TEST_F(Cache, AKernelIsCompiledOnlyWhenItsEntryIsMissingOrDamaged) {
  const std::vector<char> cubin = gpu::cached_cubin(small_program());
  const fs::path entry = scratch_.files().at(0);
  ASSERT_TRUE(cache_.store(entry.stem(), contents_));
  EXPECT_EQ(gpu::cached_cubin(small_program()), contents_);

  fs::resize_file(entry, 1000);
  EXPECT_EQ(gpu::cached_cubin(small_program()), cubin);
  EXPECT_EQ(cache_.load(entry.stem()), cubin);
}

TEST_F(Cache, SourceAndArchitectureArePartOfTheKey) {
  gpu::Program program = small_program();
  const std::vector<char> cubin = gpu::cached_cubin(program);
  EXPECT_NE(gpu::cached_cubin(small_program(1)), cubin);
  program.arch = "sm_80";
  EXPECT_NE(gpu::cached_cubin(program), cubin);
  EXPECT_THAT(scratch_.files(), SizeIs(3));
}

TEST_F(Cache, AFailedCompileReportsItsLogAndStoresNothing) {
  const gpu::Program program{"broken", "int x = no_such_name;", "sm_90a"};
  EXPECT_THAT([&] { gpu::cached_cubin(program); }, Fails(FULMEN_DEVICE_ERROR, "no_such_name"));
  EXPECT_THAT(scratch_.files(), IsEmpty());
}

}  // namespace
}  // namespace fulmen::test
