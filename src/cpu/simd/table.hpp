// The kernels of the instruction set that the including file has chosen.
#pragma once

#include "cpu/simd/copy.hpp"
#include "cpu/simd/decode.hpp"
#include "cpu/simd/product.hpp"
#include "cpu/simd/rotate.hpp"
#include "cpu/simd/softmax.hpp"
#include "cpu/simd/terms.hpp"
#include "cpu/simd/weights.hpp"

namespace fulmen::cpu::FULMEN_ISA {

constexpr Kernels make_table(const char* name) {
  return {
      .name = name,
      .lanes = kLanes,
      .panel_vectors = kPanelVectors,
      .load = load,
      .add = add,
      .store = store,
      .transpose = transpose,
      .rotate = rotate,
      .multiply = multiply,
      .dot_keys = dot_keys,
      .add_values = add_values,
      .dot_rows = dot_rows,
      .absorb_columns = absorb_columns<>,
      .absorb_rows = absorb_rows,
      .differentiate = differentiate,
      .apply_terms = apply_terms,
      .draw = draw,
      .drop = drop,
      .weigh = weigh,
      .differentiate_pairs = differentiate_pairs,
  };
}

}  // namespace fulmen::cpu::FULMEN_ISA
