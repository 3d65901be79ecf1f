#include "conformance/features.hpp"

#include <algorithm>

namespace fulmen::conformance {
namespace {

using Limits = std::numeric_limits<int32_t>;

// The queries and keys are more often whole than the sequences and heads are.
Axes draw_axes(Dice& dice) {
  return {dice.one_in(2), dice.one_in(2), !dice.one_in(3), !dice.one_in(4)};
}

fulmen_dtype draw_float(Dice& dice) { return kDtypes.at(dice.between(0, 2)); }

fulmen_dtype draw_eight_bits(Dice& dice) {
  return dice.pick({FULMEN_FLOAT8_E4M3, FULMEN_FLOAT8_E5M2, FULMEN_HIFLOAT8});
}

OverScores draw_booleans(Dice& dice) {
  return {dice.pick({FULMEN_BOOL, FULMEN_BIT}), draw_axes(dice)};
}

RangeForm draw_range_form(Dice& dice, int heads) {
  return {dice.between(1, 2), dice.one_in(2), dice.one_in(2) ? std::max(heads, 1) : 1,
          !dice.one_in(6)};
}

void draw_mask_forms(Dice& dice, Case& c) {
  enum Form { kKeyRanges, kHiddenQueries, kBooleans, kBlocks };
  const Form first = dice.pick({kKeyRanges, kHiddenQueries, kBooleans, kBooleans, kBlocks});
  const bool has_others = dice.one_in(3);
  const auto has = [&](Form form) { return form == first || (has_others && dice.one_in(2)); };
  if (has(kKeyRanges)) {
    c.key_ranges = draw_range_form(dice, c.heads);
    // One range for all heads would need no map.
    if (first == kKeyRanges && c.key_ranges.heads == 1) c.key_ranges.pairs = 2;
  }
  if (has(kHiddenQueries)) {
    const int heads = dice.pick({c.heads, std::min(c.kv_heads, c.heads)});
    c.hidden_queries = draw_range_form(dice, heads);
  }
  if (has(kBooleans)) c.mask = draw_booleans(dice);
  if (has(kBlocks)) {
    c.blocks = {dice.pick({1, 7, 16, 48, 64, 100, 128, 5000}),
                dice.pick({1, 5, 32, 64, 96, 100, 128, 160}), draw_axes(dice)};
    const bool has_bits = c.blocks.keys % 32 == 0 && c.blocks.queries <= 128 && !dice.one_in(4);
    if (has_bits) c.blocks.partial = dice.between(1, 6);
  }
  c.has_tile_map = dice.one_in(2);
}

fulmen_dtype draw_gradient(Dice& dice, const Variant& variant, fulmen_dtype of) {
  if (variant[kResults] == 0 || dice.one_in(4)) return FULMEN_ABSENT;
  return dice.one_in(2) ? of : draw_float(dice);
}

// Two lowest values would add up to more than fp32 holds, so only one bias `may_be_lowest`.
BiasForm draw_bias(Dice& dice, const Variant& variant, fulmen_dtype dtype, bool may_be_lowest) {
  using enum BiasValues;
  BiasForm form{.dtype = dtype, .axes = draw_axes(dice)};
  form.values = dice.pick({kNoise, kNoise, kInfinities, kHuge, may_be_lowest ? kLowest : kNoise});
  if (dice.one_in(3)) {
    const bool hides = form.values == kInfinities || form.values == kLowest;
    form.scale = hides ? dice.pick({0.125F, 1.0F}) : dice.pick({0.125F, -0.5F, 1.7F});
  }
  form.gradient = draw_gradient(dice, variant, dtype);
  return form;
}

void draw_biases(Dice& dice, const Variant& variant, Case& c) {
  if (variant[kBias] == kTiledBias) {
    c.bias = draw_bias(dice, variant, c.type_or_default(FULMEN_ABSENT), true);
    c.bias.axes[2] = c.bias.axes[3] = c.bias.aligned = true;
  } else if (variant[kBias] != 0) {
    c.bias = draw_bias(dice, variant, static_cast<fulmen_dtype>(variant[kBias]), true);
  }
  if (variant[kBias2] != 0) {
    c.bias2 = draw_bias(dice, variant, static_cast<fulmen_dtype>(variant[kBias2]),
                        c.bias.values != BiasValues::kLowest);
  }
  // lse alone would lose the sum.
  if (c.bias.values == BiasValues::kLowest || c.bias2.values == BiasValues::kLowest) {
    c.from_lse = false;
  }
}

void draw_positions(Dice& dice, const Variant& variant, Case& c) {
  if (variant[kAlibi] == 0 && variant[kRelativeBias] == 0) return;
  if (variant[kAlibi] != 0) {
    c.alibi = static_cast<fulmen_alibi>(variant[kAlibi] - 1);
    c.alibi_axes = draw_axes(dice);
  }
  if (variant[kRelativeBias] != 0) {
    const auto dtype = static_cast<fulmen_dtype>(variant[kRelativeBias]);
    const int length =
        dice.pick({1, dice.between(2, 70), 257, 2 * std::max(c.queries, c.keys) + 1});
    const int center = dice.one_in(4) ? dice.between(-9, length + 9) : length / 2;
    c.relative_bias = {dtype, draw_axes(dice), length, center, draw_gradient(dice, variant, dtype)};
  }
  c.origin.anchor = dice.between(FULMEN_UNBOUNDED, FULMEN_TOP_LEFT);
  if (dice.one_in(2)) {
    c.origin.distance =
        dice.one_in(8) ? dice.pick({-1'000'000'000, 1'000'000'000}) : dice.between(-70, 70);
  }
  if (dice.one_in(2)) return;
  const bool is_wild = dice.one_in(6);
  c.position_offsets.resize(c.sequences().size());
  for (int32_t& offset : c.position_offsets) {
    offset = is_wild ? dice.pick({Limits::min(), Limits::max()}) : dice.between(-100, 300);
  }
}

void draw_dropout(Dice& dice, int source, Case& c) {
  // Large factors would take fp16's gradients past its range where the scores are large too.
  c.dropout = dice.one_in(10) ? 1 : dice.pick({0.001, 0.1, 0.1, 0.5, c.score_shift ? 0.3 : 0.9});
  if (source == kGiven) {
    c.dropout_mask = draw_booleans(dice);
    return;
  }
  c.has_seed_tensor = dice.one_in(2);
  for (int64_t* number : {&c.dropout_seed, &c.dropout_offset}) {
    const uint64_t high = dice.bits();
    *number = static_cast<int64_t>(high << 32 | dice.bits()) >> (c.has_seed_tensor ? 11 : 0);
  }
  Dice place(static_cast<uint32_t>(c.dropout_seed));
  if (place.one_in(2)) return;
  c.dropout_first_query = 16 * place.pick({0, 1, 7, 65539});
  c.dropout_first_key = 16 * place.pick({1, 2, 13, 60'000'001});
  c.dropout_heads_before = place.pick({0, 1, 5});
  c.dropout_heads_after = place.pick({0, 2});
}

ScaleForm draw_scales(Dice& dice) {
  if (dice.one_in(5)) return {};
  return {true, draw_axes(dice), dice.pick({0, 0, 1, 24, 64, 128}), dice.one_in(3)};
}

// A GPU computes 8-bit inputs in bf16, so they take its kernels, and fp16 results the wide ones.
void draw_types(Dice& dice, const Variant& variant, Case& c) {
  const bool may_be_narrow = variant.cache <= kCacheOfQ && !variant.decodes() && !variant.is_latent;
  if (c.dtype == FULMEN_BFLOAT16 && !c.score_shift && may_be_narrow &&
      dice.one_in(variant.is_plain() ? 6 : 3)) {
    c.dtype = draw_eight_bits(dice);
    c.dout_dtype = dice.one_in(2) ? draw_eight_bits(dice) : draw_float(dice);
    for (ScaleForm* form : {&c.q_scales, &c.k_scales, &c.v_scales}) *form = draw_scales(dice);
    if (has_eight_bits(c.dout_dtype)) c.dout_scales = draw_scales(dice);
  }
  const auto wide = [&] {
    return has_eight_bits(c.dtype) && dice.one_in(2) ? FULMEN_FLOAT16 : FULMEN_FLOAT32;
  };
  if ((variant[kWide] & kWideOut) != 0) c.out_dtype = wide();
  if ((variant[kWide] & kWideGradients) != 0) c.gradient_dtype = wide();
  if (c.qk_dim > 1 && dice.one_in(6)) {
    c.tail = c.qk_dim > 64 && dice.one_in(2) ? 64 : dice.between(1, c.qk_dim - 1);
  }
}

}  // namespace

void draw_features(Dice& dice, const Variant& variant, Case& c) {
  draw_types(dice, variant, c);
  c.look = dice.pick({Look::kCells, Look::kCells, Look::kDocuments, Look::kPadding, Look::kNoise});
  c.spare = dice.one_in(2) ? 0 : dice.between(1, 40);
  if (variant[kMasks] == kMapped) draw_mask_forms(dice, c);
  if (variant[kSoftcap] != 0) c.softcap = dice.pick({0.25F, 2.0F, 5.0F, 30.0F, 1e4F});
  draw_biases(dice, variant, c);
  draw_positions(dice, variant, c);
  c.has_sinks = variant[kSinks] != 0;
  c.has_dsinks = c.has_sinks && !dice.one_in(4);
  if (variant[kDropout] != 0) draw_dropout(dice, variant[kDropout], c);
  if (variant[kResults] != 0 && dice.one_in(2)) c.weights = {draw_float(dice), draw_axes(dice)};
}

void suit_eight_bit_cores(Dice& dice, Case& c) {
  c.dtype = FULMEN_FLOAT8_E4M3;
  c.qk_dim = (c.qk_dim + 15) / 16 * 16;
  c.v_dim = (c.v_dim + 15) / 16 * 16;
  for (ScaleForm* form : {&c.q_scales, &c.k_scales, &c.v_scales}) {
    *form = draw_scales(dice);
    if (form->block != 0) form->block = dice.pick({form == &c.q_scales ? 16 : 256, 128});
  }
  c.tail = 0;
  c.score_shift.reset();
  c.mixed_storage = c.broadcast = false;
  c.forward_only = c.from_lse = true;
  if (c.saves()) c.saved = Saved::kWhatBackwardReads;
}

}  // namespace fulmen::conformance
