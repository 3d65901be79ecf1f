// rotary_rates, the scales of a cache's slots and tail_scale, written from fulmen.h.
#pragma once

#include "conformance/attention.hpp"
#include "conformance/variants.hpp"

namespace fulmen::conformance {

// Adds some of them to a case that is otherwise complete, and takes away what they exclude.
void draw_reading(Dice& dice, const Variant& variant, Case& c);

// After the cache. The scales of slots that no sequence uses are NaN.
void make_reading(Attention& attention);

// `to` holds only that sequence of `from`, in other slots.
void move_slot_scales(const Attention& from, int sequence, Attention& to);

// `values` are those of q, k or v, with the tail, as [batch or sequences, tokens, heads, dim].
void apply_reading(const Attention& attention, const Array& array, Values& values);

}  // namespace fulmen::conformance
