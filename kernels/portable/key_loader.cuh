// How K and V reach a forward block: from windows of plain tensors, or from a cache. A KeyLoader
// lies in shared memory, and all of the block's threads call each of its functions.
#pragma once

#include "common/gather.cuh"
#include "portable/tile.cuh"

namespace fulmen::portable {

template <Element kElement, CacheKind kKind, int kWarps>
class KeyLoader {
 public:
  // Ahead of a barrier.
  FULMEN_INLINE void prepare(const CacheParameters& p, int32_t sequence, int32_t kv_head,
                             int32_t first_value_column) {
    if constexpr (kIsScaled) codes_.fill(p.code, 32 * kWarps);
    if (threadIdx.x != 0) return;
    keys_ = p.cache.keys_of(sequence);
    head_ = kv_head;
    first_value_column_ = first_value_column;
    k_scale_ = p.rows.k_scales.at(sequence, kv_head);
    v_scale_ = p.rows.v_scales.at(sequence, kv_head);
  }

  template <bool kValues, int kRows, int kColumns>
  FULMEN_INLINE void start(const CacheParameters& p, Tile<kElement, kRows, kColumns>& tile,
                           const Window<kElement>& /*unused*/, int key, int column,
                           MovedValues moved = {}) const {
    const int first_key = key + first_row<kRows>();
    CacheSlot slot[1];
    find_slots(slot, p.cache, keys_, first_key + opaque_lane() % (kRows / kWarps));
    const auto start_with = [&](const auto& gather) {
      start_gather<kValues>(gather, p.rows, kValues ? first_value_column_ : column, head_,
                            moved.of(slot[0], keys_), keys_.slots.size() - first_key);
    };
    kIsScaled&& p.has_codes ? start_with(share_of<true>(tile)) : start_with(share_of<false>(tile));
  }

  // Returns when every load can be read. `tiles` are those that start() was given since last time.
  FULMEN_INLINE void finish(const CacheParameters& p, auto&... tiles) const {
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
    if constexpr (kIsScaled) {
      if (p.has_codes) (share_of<true>(tiles).widen(p.code, codes_), ...);
    }
    sync_block<32 * kWarps>();
  }

  FULMEN_INLINE void scale_products(auto& s) const { scale(s, k_scale_); }
  FULMEN_INLINE void scale_output(auto& o) const { scale(o, v_scale_); }

 private:
  static constexpr bool kIsScaled = kKind == CacheKind::kEightBit;

  template <int kRows>
  FULMEN_INLINE static int first_row() {
    static_assert(kRows % kWarps == 0);
    return static_cast<int>(opaque_thread() / 32) * (kRows / kWarps);
  }

  template <bool kCodes, int kRows, int kColumns>
  FULMEN_INLINE static auto share_of(Tile<kElement, kRows, kColumns>& tile) {
    return Gather<kElement, kCodes, kRows / kWarps, Tile<kElement, kRows, kColumns>>(
        tile, first_row<kRows>());
  }

  FULMEN_INLINE static void scale(auto& sums, float factor) {
    if constexpr (kIsScaled) {
      sums.for_each([&](int /*row*/, int /*n*/, float& x) { x = ptx::rounded_product(x, factor); });
    }
  }

  CachedKeys keys_;
  int32_t head_;
  int32_t first_value_column_;
  float k_scale_;
  float v_scale_;
  CodeTable<kElement, kIsScaled> codes_;
};

template <Element kElement, int kWarps>
class KeyLoader<kElement, CacheKind::kNone, kWarps> {
 public:
  FULMEN_INLINE void prepare(const auto&... /*unused*/) {}

  template <bool kValues>
  FULMEN_INLINE void start(const CacheParameters& /*none*/, auto& tile,
                           const Window<kElement>& window, int key, int column,
                           MovedValues /*in the window*/ = {}) const {
    start_load<32 * kWarps>(tile, window, key, column);
  }
  FULMEN_INLINE void finish(const auto&... /*unused*/) const { finish_loads<32 * kWarps>(); }

  FULMEN_INLINE void scale_products(auto& /*s*/) const {}
  FULMEN_INLINE void scale_output(auto& /*o*/) const {}
};

}  // namespace fulmen::portable
