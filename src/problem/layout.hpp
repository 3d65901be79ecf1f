// The tensors of a problem, and the rules that hold for each of them alone.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <ostream>
#include <span>

#include "fulmen/fulmen.h"

namespace fulmen {

enum class Access { kNone, kRead, kWrite };

enum class Kind {
  kOther,
  kVectorised,  // A GPU reads or writes it 16 bytes at a time, unless it is declared unaligned.
  kMapped,      // Building the tile map reads it.
};

struct TensorField {
  const char* name;
  fulmen_layout fulmen_problem::*layout;
  size_t pointer_offset;  // In fulmen_arguments.
  const char* axes;
  int16_t rank;
  Access forward;
  Access backward;
  Kind kind = Kind::kOther;

  const void* pointer(const fulmen_arguments& arguments) const {
    const void* found = nullptr;
    std::memcpy(static_cast<void*>(&found),
                reinterpret_cast<const char*>(&arguments) + pointer_offset, sizeof found);
    return found;
  }

  Access access(const fulmen_problem& p) const {
    if (p.pass == FULMEN_BACKWARD) return backward;
    const bool is_cache = layout == &fulmen_problem::k || layout == &fulmen_problem::k_tail ||
                          (layout == &fulmen_problem::v && p.v_in_k == 0);
    return is_cache && p.new_k.dtype != FULMEN_ABSENT ? Access::kWrite : forward;
  }
};

constexpr size_t kTensorFields = 59;

// Every layout of fulmen_problem, in its order.
const std::array<TensorField, kTensorFields>& tensor_fields();

// Prints as "[2, 3, 4]".
struct List {
  std::span<const int64_t> values;
};

std::ostream& operator<<(std::ostream& stream, List list);

// The layout's rank has been checked.
inline std::span<const int64_t> shape_of(const fulmen_layout& layout) {
  return {layout.shape, static_cast<size_t>(layout.rank)};
}

bool is_empty(const fulmen_layout& layout);

// Checks a present layout's type code, rank, extents and strides, and gives stride 0 to every axis
// along which no step can be taken. Afterwards its elements' byte offsets and their count fit an
// int64_t with room to spare.
void normalise(const TensorField& field, Access access, fulmen_layout& layout);

}  // namespace fulmen
