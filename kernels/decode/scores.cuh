// From a warp's products to its scores. Each row is a query and a head of its own, and every
// feature is a branch: beside the wait for memory they cost nothing.
#pragma once

#include "common/hooks.cuh"
#include "decode/schedule.cuh"

namespace fulmen::decode {

class Scorer {
 public:
  FULMEN_INLINE Scorer(const Parameters& p, const Piece& piece, int band)
      : p_(p), piece_(piece), first_row_(band * kBandRows) {
    const float scale = p.terms.softcap != 0.0F ? p.terms.softcap_factor : p.scale;
    const bool are_keys_scaled = kConfig.extra == Extra::kRotation;
    factor_ = are_keys_scaled ? scale : scale * p.kv.k_scales.at(piece.sequence, piece.kv_head);
    const Band rule = p.geometry.band.resolve(piece.queries.length, piece.key_count);
    UNROLLED
    for (int row = 0; row < 2; ++row) {
      const Span keys = visible_keys(p.geometry.ranges.data != nullptr, p.geometry, rule,
                                     piece.queries, place(row).query);
      visible_[row] = intersect({keys.begin, greater(keys.end, 0)}, piece.keys);
      slopes_[row] = !kConfig.lean && p.terms.slopes ? p.terms.slope(head(row)) : 0.0F;
    }
    is_fused_ = p.terms.softcap == 0.0F && !p.terms.slopes && is_fusable(factor_);
    const Span both = intersect(visible_[0], visible_[1]);
    const int32_t unmasked = is_fused_ ? piece.key_count - p.recent.keys : 0;
    plain_ = {ptx::warp_max(both.begin), ptx::warp_min(lesser(both.end, unmasked))};
  }

  // What is left for the softmax to apply.
  FULMEN_INLINE float scale() const { return is_fused_ ? factor_ : 1.0F; }

  // The whole warp calls it.
  template <int kKeys>
  FULMEN_INLINE void apply(Accumulator<kKeys>& s, int32_t first_key) const {
    const Span keys{first_key, first_key + kKeys};
    if (plain_.covers(keys)) return;
    if (!is_fused_) multiply(s, factor_);
    if (!kConfig.lean && p_.terms.softcap != 0.0F) {
      take_tanh(s);
      multiply(s, p_.terms.softcap);
    }
    if (!kConfig.lean && p_.terms.slopes) add_alibi(s, first_key);
    if (p_.recent.data && keys.end > piece_.key_count - p_.recent.keys) hide_recent(s, first_key);
    UNROLLED
    for (int row = 0; row < 2; ++row) {
      hide_outside(s, row, {visible_[row].begin - first_key, visible_[row].end - first_key});
    }
  }

 private:
  FULMEN_INLINE Piece::Row place(int row) const {
    return piece_.row(p_, first_row_ + row_in_warp(row));
  }
  FULMEN_INLINE Head head(int row) const {
    return {piece_.sequence, place(row).head, piece_.queries, {0, 0, piece_.key_count}};
  }

  template <int kKeys>
  FULMEN_INLINE static void multiply(Accumulator<kKeys>& s, float factor) {
    s.for_each([&](int /*row*/, int /*n*/, float& x) { x = ptx::rounded_product(x, factor); });
  }

  template <int kKeys>
  FULMEN_INLINE void add_alibi(Accumulator<kKeys>& s, int32_t first_key) const {
    const int64_t diagonal = p_.terms.diagonal(head(0)) - first_key - column_in_warp(0);
    const float first[2] = {static_cast<float>(diagonal + place(0).query),
                            static_cast<float>(diagonal + place(1).query)};
    s.for_each([&](int row, int n, float& x) {
      const int further = n / 2 * 8 + n % 2;
      const float distance = fabsf(first[row] - static_cast<float>(further));
      x = fmaf(-slopes_[row], p_.alibi_square_root ? ptx::square_root(distance) : distance, x);
    });
  }

  template <int kKeys>
  FULMEN_INLINE void hide_recent(Accumulator<kKeys>& s, int32_t first_key) const {
    uint64_t shown = 0;  // A word for each row.
    ROLLED
    for (int i = 0; i < s.kSize; ++i) {
      const int row = i % 2;
      const bool shows =
          p_.recent.shows(head(row), place(row).query, first_key + column_in_warp(i / 2));
      shown |= static_cast<uint64_t>(shows) << (32 * row + i / 2);
    }
    s.for_each([&](int row, int n, float& x) {
      x = (shown >> (32 * row + n) & 1) != 0 ? x : -ptx::infinity();
    });
  }

  const Parameters& p_;
  const Piece& piece_;
  int first_row_;
  float factor_;
  bool is_fused_;
  Span plain_;  // The keys whose products need nothing done to them.
  Span visible_[2];
  float slopes_[2];
};

}  // namespace fulmen::decode
