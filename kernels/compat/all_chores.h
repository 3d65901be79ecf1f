// Every chore, for the code that is written once for each.
#pragma once

#include "compat/ascend_chores.h"
#include "compat/flashinfer_chores.h"

// clang-format off
#define FULMEN_CHORES(X)                                                                           \
  X(Copy) X(Upload) X(FindSequences) X(MoveStatistics) X(JoinRanges) X(MarkDropped)                \
  X(FindKeyRanges) X(InvertMask) X(DrawKept) X(FindKept) X(MoveBlocks) X(Widen)                    \
  X(DealItems) X(MarkItems) X(FindListedTokens) X(KeepRows) X(DeliverLse)
// clang-format on
