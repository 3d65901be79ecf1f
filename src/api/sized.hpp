// Size-tagged structs, whose caller may have been built against an older or a newer header.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "problem/error.hpp"

namespace fulmen {

template <class T>
T& dereference(const char* name, T* pointer) {
  if (pointer == nullptr) fail(FULMEN_INVALID_ARGUMENT, name, " is null.");
  return *pointer;
}

template <class Struct>
size_t checked_size(const char* name, const Struct* theirs) {
  // No release will come near the upper limit. It keeps an uninitialised size from being followed.
  constexpr size_t kLargest = size_t{1} << 16;
  const size_t size = dereference(name, theirs).size;
  if (size <= sizeof(size_t) || size > kLargest || size % alignof(Struct) != 0) {
    fail(FULMEN_INVALID_ARGUMENT, name, "->size is ", size,
         ", but must be the sizeof of the struct, which is ", sizeof(Struct), " in this release.");
  }
  return size;
}

// Fields that the caller does not know are zero. Fields that we do not know must be.
template <class Struct>
Struct read_sized(const char* name, const Struct* theirs) {
  const size_t size = checked_size(name, theirs);
  const auto* bytes = reinterpret_cast<const std::byte*>(theirs);
  for (size_t i = sizeof(Struct); i < size; ++i) {
    if (bytes[i] != std::byte{0}) {
      fail(FULMEN_UNSUPPORTED, name, " sets a field at byte ", i, ", but Fulmen ", fulmen_version(),
           " knows only its first ", sizeof(Struct), " bytes. Use a newer library.");
    }
  }
  Struct ours{};
  std::memcpy(&ours, theirs, std::min(size, sizeof(Struct)));
  ours.size = sizeof(Struct);
  return ours;
}

// Fills the fields that the caller knows, with zeros where we do not.
template <class Struct>
void write_sized(const char* name, Struct ours, Struct* theirs) {
  ours.size = checked_size(name, theirs);
  std::memset(theirs, 0, ours.size);
  std::memcpy(theirs, &ours, std::min(ours.size, sizeof(Struct)));
}

}  // namespace fulmen
