// The parameters of the kernel that runs ahead of attention over a cache.
#pragma once

#include "common/cache.h"
#include "common/utility_parameters.h"

namespace fulmen {

constexpr int kAppendPieces = 64;  // Of one token, that a warp takes at a time.
constexpr int kMostMoves = 5;

// new_k, new_k_tail or new_v on its way into the cache, or q or q_tail into the workspace. Columns
// that `from` lacks become zeros.
struct Move {
  Rows from;
  Rows to;
  HeadScales scales;  // Of an 8-bit cache.
  int32_t heads;
  int32_t first_column;  // Among those of both parts, which the rotary embedding counts.
  bool is_query;
  bool rotates;
  bool has_vectors;  // A piece is kCopyVector columns, and not one.
  int32_t slices;    // Of a token, each kAppendPieces pieces.
  int64_t jobs;      // The slices of all its tokens.
};

struct AppendParameters {
  Cache cache;
  Rotary rotary;
  Packing queries;
  Element element;  // Of q and the new tokens, unless takes_codes.
  Element table_element;
  EightBit code;
  bool takes_codes;  // The new tokens have 8 bits.
  bool holds_codes;  // The cache has.
  int32_t move_count;
  Move moves[kMostMoves];
  int32_t* status;
  int32_t check_parts;  // The warps that share the pages of a sequence. 0 if `status` is null.
  int64_t jobs;         // Of the moves and the checks together.
};

}  // namespace fulmen
