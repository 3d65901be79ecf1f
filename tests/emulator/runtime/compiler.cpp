#include "runtime/compiler.hpp"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <sstream>
#include <stdexcept>

#include "gpu/cache.hpp"
#include "gpu/sha256.hpp"
#include "gpu/system.hpp"
#include "problem/error.hpp"
#include "runtime/image.hpp"

namespace emulator {
namespace {

namespace fs = std::filesystem;
using fulmen::concat;

// The sanitizers only insert calls, before each access to memory. memory.cpp defines the callees.
constexpr const char* kCompile =
    "'" EMULATOR_COMPILER
    "' -std=c++20 -O1 -g1 -march=x86-64-v3 -ffp-contract=off -w"
    " -fno-strict-aliasing -fno-exceptions -fPIC -fno-plt -fvisibility=hidden -fno-gnu-unique"
    " -fsanitize=kernel-address,alignment,integer-divide-by-zero"
    " --param=asan-instrumentation-with-call-threshold=0 --param=asan-stack=0"
    " --param=asan-globals=0";

std::string read_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

std::string output_of(const std::string& command) {
  std::FILE* pipe = popen((command + " 2>&1").c_str(), "re");
  if (pipe == nullptr) throw std::runtime_error("cannot run " + command);
  std::string text;
  for (int c = 0; (c = std::fgetc(pipe)) != EOF;) text += static_cast<char>(c);
  if (pclose(pipe) != 0) throw std::runtime_error(concat(command, " failed:\n", text));
  return text;
}

class Scratch {
 public:
  Scratch() {
    if (mkdtemp(folder_.data()) == nullptr) throw std::runtime_error("cannot create " + folder_);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    fs::remove_all(folder_, ignored);
  }

  void write(const std::string& name, const std::string& text) const {
    const fs::path path = fs::path(folder_) / name;
    fs::create_directories(path.parent_path());
    std::ofstream(path) << text;
  }
  std::string read(const std::string& name) const { return read_file(fs::path(folder_) / name); }
  void run(const std::string& command) const {
    output_of(concat("cd '", folder_, "' && ", command));
  }

 private:
  std::string folder_ = fs::temp_directory_path() / "fulmen-emulator-XXXXXX";
};

// The real ptx/ is left out, so a wrapper that has no twin fails to compile.
void unpack(const char* image, const Scratch& scratch) {
  const auto next = [&] { return std::string(image += std::strlen(image) + 1); };
  if (image != kImageMark) throw std::runtime_error("it does not come from the emulator's NVRTC");
  const fs::path patches = fulmen::gpu::environment("FULMEN_EMULATOR_PATCHES");
  for (std::string path = next(); !path.empty(); path = next()) {
    const std::string text = next();
    const bool is_patched = !patches.empty() && fs::exists(patches / path);
    if (!path.starts_with("ptx/"))
      scratch.write(path, is_patched ? read_file(patches / path) : text);
  }
}

// A kernel takes its parameters by value, so only code that knows their type can call it. That goes
// in front of each kernel, on the same line.
std::string add_entries(std::string text) {
  constexpr std::string_view kMark = "EMULATED_KERNEL";
  for (size_t mark = 0; (mark = text.find(kMark, mark)) != std::string::npos;) {
    const size_t begin = mark + kMark.size();
    std::string declaration = text.substr(begin, text.find(')', begin) + 1 - begin);
    std::ranges::replace(declaration, '\n', ' ');
    const std::string head = declaration.substr(0, declaration.find('('));
    const std::string name = head.substr(head.rfind(' ') + 1);
    text.replace(mark, kMark.size(),
                 concat(declaration, R"(; extern "C" __attribute__((visibility("default"))))",
                        " const ::emulator::Entry emulated_", name, " = ::emulator::entry_of<",
                        name, ">(", name, R"(); extern "C")"));
  }
  return text;
}

// The key is the preprocessed text, so a change to one kernel does not recompile the others.
std::vector<char> compile(const char* image) {
  const Scratch scratch;
  unpack(image, scratch);
  scratch.run(concat(kCompile, " -E -fno-working-directory -I. -I'" EMULATOR_HEADERS "' -include '",
                     EMULATOR_HEADERS "/cuda.h' -x c++ ", kProgramPath, " -o program.ii"));
  const std::string text = add_entries(scratch.read("program.ii"));
  const auto cache = fulmen::gpu::DiskCache::from_environment();
  const std::string key = "emulated-" + fulmen::gpu::sha256(kCompile + text);
  if (auto stored = cache.load(key)) return *std::move(stored);

  scratch.write("program.ii", text);
  Dl_info driver{};
  dladdr(&position, &driver);
  scratch.run(concat(kCompile, " -shared -nostartfiles program.ii -o program.so ",
                     fs::absolute(driver.dli_fname)));
  const std::string bytes = scratch.read("program.so");
  cache.store(key, bytes);
  return {bytes.begin(), bytes.end()};
}

}  // namespace

// The file lives in memory, and stays open for addr2line.
Module::Module(const char* image) {
  const std::vector<char> code = compile(image);
  const int file = memfd_create("emulated", MFD_CLOEXEC);
  if (write(file, code.data(), code.size()) != std::ssize(code)) {
    throw std::runtime_error(concat("cannot hold the module: ", std::strerror(errno)));
  }
  path_ = concat("/proc/", getpid(), "/fd/", file);
  library_ = fulmen::gpu::open_library(path_);
  if (library_ == nullptr) throw std::runtime_error(fulmen::gpu::loader_error());
}

const Kernel* Module::find(const std::string& name) {
  const auto* entry = static_cast<const Entry*>(dlsym(library_, ("emulated_" + name).c_str()));
  if (entry == nullptr) return nullptr;
  return &kernels_.try_emplace(name, Kernel{name, entry, this}).first->second;
}

std::string Module::describe(const std::vector<void*>& calls) const {
  std::string command = "addr2line -i -e " + path_ + " 0";
  for (void* call : calls) {
    Dl_info info{};
    if (dladdr(call, &info) == 0 || info.dli_fname != path_) continue;
    command +=
        concat(" ", std::hex, static_cast<char*>(call) - static_cast<char*>(info.dli_fbase) - 1);
  }
  std::istringstream lines(output_of(command + " || true"));
  std::string text;
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with('?') || line.starts_with(EMULATOR_HEADERS)) continue;
    line = line.substr(line.rfind('/') + 1);
    text += (text.empty() ? "" : " < ") + line.substr(0, line.find(' '));
  }
  return text;
}

}  // namespace emulator
