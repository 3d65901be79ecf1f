// Where equal items do not divide by the blocks, the last wave leaves SMs idle. So a few items run
// as relays: the first tickets stand for their first legs, and the last tickets for the rest. First
// legs of every length spread the times at which blocks come free, and the last legs, longest
// first, fill what is left. A warp's rows pass from one leg to the other through the workspace.
#pragma once

#include "common/fragment.cuh"
#include "hopper/forward_parameters.h"
#include "ptx/global.cuh"

namespace fulmen::hopper::forward {

enum class Leg : char { kWhole, kFirst, kLast };

// What the softmax knows of a thread's two rows.
struct RowState {
  float reference[2];
  float sum[2];
};

// Of one warp.
class Baton {
 public:
  FULMEN_INLINE Baton(const Relays& relays, int relay, int warp)
      : is_passed_(relays.passed[relay * kWarps + warp]),
        words_(static_cast<float4*>(relays.batons) +
               (relay * kWarps + warp) * (kConfig.baton_bytes() / sizeof(float4)) + ptx::lane()) {}

  // For a whole block of the kernel before.
  FULMEN_INLINE static void reset_all(const Relays& relays, int threads) {
    for (uint32_t i = threadIdx.x; i < relays.count * kWarps; i += threads) relays.passed[i] = 0;
  }

  FULMEN_INLINE void pass(const RowState& rows, const Accumulator<kConfig.v_dim>& o) const {
    words_[0] = {rows.reference[0], rows.reference[1], rows.sum[0], rows.sum[1]};
    UNROLLED
    for (int i = 0; i < o.kSize; i += 4) {
      words_[32 + 8 * i] = {o.x[i], o.x[i + 1], o.x[i + 2], o.x[i + 3]};
    }
    ptx::sync_warp();
    if (ptx::lane() == 0) ptx::release_count(is_passed_, 1);
  }

  FULMEN_INLINE RowState take(Accumulator<kConfig.v_dim>& o) const {
    ptx::acquire_count(is_passed_, 1);
    UNROLLED
    for (int i = 0; i < o.kSize; i += 4) {
      const float4 four = words_[32 + 8 * i];
      o.x[i] = four.x, o.x[i + 1] = four.y, o.x[i + 2] = four.z, o.x[i + 3] = four.w;
    }
    const float4 four = words_[0];
    return {{four.x, four.y}, {four.z, four.w}};
  }

 private:
  static constexpr int kWarps = kConfig.query_tile() / kWarpRows;

  int32_t& is_passed_;
  float4* words_;
};

}  // namespace fulmen::hopper::forward
