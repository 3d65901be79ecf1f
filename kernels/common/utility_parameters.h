// The parameters of the kernels that tidy up around an attention kernel.
#pragma once

#include "common/element.h"
#include "common/visibility.h"

namespace fulmen {

constexpr int kUtilityThreads = 256;
constexpr int kCopyLanes = 8;  // That share a row.

// Copies from.dim or to.dim columns, whichever is less, and fills the rest of `to` with zeros.
struct CopyParameters {
  Rows from;
  Rows to;
  int32_t batch;
  int32_t tokens;
  int32_t heads;
  int32_t element_bytes;
};

// The outputs that are indexed by the tokens of q, or by those of k. Absent ones are null.
struct TokenOutputs {
  Packing packing;
  Rows rows[2];
  Statistics statistics;
  int32_t heads;
  int32_t status_bit;  // To report if the packing is invalid.
};

struct ClearParameters {
  TokenOutputs sides[2];
  int32_t batch;
  int32_t element_bytes;
  bool everything;  // Take every token for uncovered.
  int32_t* status;
};

}  // namespace fulmen
