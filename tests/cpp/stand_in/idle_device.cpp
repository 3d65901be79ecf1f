// Two H100s that take real cubins and run nothing. The stand-in NVRTC's cubin of zeros holds every
// kernel.
#include <elf.h>

#include <cstring>
#include <list>
#include <stdexcept>
#include <string>

#include "stand_in/device.hpp"

namespace stand_in {

const std::vector<Properties>& devices() {
  static const std::vector<Properties> all{{"Stand-in", 9, 0, 132, kSharedBytes},
                                           {"Stand-in", 9, 0, 114, kSharedBytes}};
  return all;
}

void* load_code(const void* image) {
  Elf64_Ehdr header;
  std::memcpy(&header, image, sizeof(header));
  if (header.e_ident[0] == 0) return nullptr;
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) throw std::runtime_error("refused");
  // The names of the sections lie before their headers.
  return new std::string(static_cast<const char*>(image), header.e_shoff);
}

const void* find_kernel(void* code, const char* name) {
  if (code == nullptr) return &devices();
  const std::string section = std::string(".text.") + name + '\0';
  return static_cast<std::string*>(code)->find(section) == std::string::npos ? nullptr : code;
}

void run_kernel(const void* /*kernel*/, const Launch& /*launch*/, const void* /*parameters*/) {}

fulmen::TensorMap encode(void* data, uint32_t rank, const uint64_t* /*extents*/,
                         const uint64_t* /*stride_bytes*/, const uint32_t* /*box*/) {
  return {{reinterpret_cast<uintptr_t>(data), rank}};
}

void* allocate(size_t bytes) {
  static std::list<std::vector<uint32_t>> memory;
  return memory.emplace_back(bytes / 4, 0xffffffff).data();
}

}  // namespace stand_in
