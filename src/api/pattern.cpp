#include "api/pattern.hpp"

#include "problem/features.hpp"
#include "problem/rules.hpp"

namespace fulmen {
namespace {

void check_side(const char* name, int64_t first, int64_t count) {
  if (first < 0 || count < 0 || first + count > kMaxExtent) {
    fail(kInvalid, "the pattern has ", count, " ", name, " from position ", first,
         " on, but they must lie from 0 to ", kMaxExtent, ".");
  }
}

}  // namespace

void write_pattern(const fulmen_pattern& pattern, uint8_t* kept) {
  check_probability(pattern.dropout);
  check_side("queries", pattern.first_query, pattern.queries);
  check_side("keys", pattern.first_key, pattern.keys);
  if (pattern.head < 0) fail(kInvalid, "head is ", pattern.head, ", but must not be negative.");
  if (pattern.queries == 0 || pattern.keys == 0) return;
  if (kept == nullptr) fail(kInvalid, "kept is null.");
  const Pattern drawn =
      Pattern::of(pattern.seed, pattern.seed_offset, pattern.head, keep_level(pattern.dropout));
  for (int32_t i = 0; i < pattern.queries; ++i) {
    for (int32_t j = 0; j < pattern.keys; ++j) {
      *kept++ = drawn.keeps(pattern.first_query + i, pattern.first_key + j) ? 1 : 0;
    }
  }
}

}  // namespace fulmen
