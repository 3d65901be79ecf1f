// The names by which Python fills in fulmen_problem and fulmen_arguments.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

#include "fulmen/fulmen.h"

namespace fulmen::python {

enum class Kind : uint8_t {
  kTensor,
  kVectorised,  // A tensor whose layout says whether it is aligned.
  kInt16,
  kInt32,
  kInt64,
  kFloat,
  kDouble,
  kScale,   // Sets has_scale too.
  kBand,    // The anchors and distances of left and right.
  kFormat,  // The fulmen_dtype of the codes in q, k, v, the tails and the new tokens.
  kDoutFormat,
  kSeed,  // Or another int64 of dropout. This and the next two are arguments only.
  kStatus,
  kTileMap
};

struct Field {
  const char* name;
  Kind kind;
  uint16_t in_problem;  // In bytes, as is the next.
  uint16_t in_arguments;
};

constexpr size_t kMostFields = 104;

const Field& field_at(size_t index);
size_t index_of(const Field& field);

template <class T>
void store(fulmen_arguments& arguments, const Field& field, T value) {
  std::memcpy(reinterpret_cast<char*>(&arguments) + field.in_arguments,
              static_cast<const void*>(&value), sizeof(T));
}

// Null if there is none.
const Field* find_field(std::string_view name);

// Raises TypeError if there is none. Call it with the GIL held.
const Field& field_named(nanobind::handle name);
const Field& field_named(const char* name);

}  // namespace fulmen::python
