// What turns the dots of a window into scores. Each term is a loop of its own over one row, so one
// that is off costs a branch. A score's bits do not depend on its lane or its window.
#pragma once

#include "cpu/simd/copy.hpp"

namespace fulmen::cpu::FULMEN_ISA {

FULMEN_INLINE Floats magnitude(Floats x) { return bits_as<Floats>(bits_as<Words>(x) & ~kSignBit); }

// softcap * tanh(scale * dot / softcap) and, unless it is null, its derivative by scale * dot.
inline void cap_scores(float* row, Span columns, const Terms& terms, float* derivative) {
  const float scale = terms.scale;
  const float cap = terms.shared->softcap;
  const float factor = terms.shared->softcap_factor;
  for (int32_t column = columns.begin; column < columns.end; column += kLanes) {
    const Floats dots = read(row + column);
    const Floats x = dots * factor;
    // Near 0, a minimax polynomial of tanh(x) / x - 1 corrects the plain score. So a score far
    // below the cap keeps all its digits, even where x underflows.
    const Floats square = x * x;
    Floats excess = splat(-0.00571704051F);
    excess = multiply_add(excess, square, splat(0.0206505824F));
    excess = multiply_add(excess, square, splat(-0.0537434965F));
    excess = multiply_add(excess, square, splat(0.133314908F));
    excess = multiply_add(excess, square, splat(-0.333332837F));
    const Floats near = multiply_add(dots * scale, excess * square, dots * scale);
    // Elsewhere, tanh |x| = 1 - gap.
    const Floats e = exponential(magnitude(x) * -2.0F);
    const Floats gap = (e + e) / (1.0F + e);
    const auto far = bits_as<Floats>(bits_as<Words>(multiply_add(gap, splat(-cap), splat(cap))) |
                                     (bits_as<Words>(x) & kSignBit));
    write(row + column, magnitude(x) < 0.625F ? near : far);
    if (derivative != nullptr) write(derivative + column, gap * (2.0F - gap));
  }
}

// `offset` is p - j at column 0.
inline void add_alibi(float* row, Span columns, int64_t offset, float slope, bool take_root) {
  // It may not fit 32 bits. Both parts are exact in fp32, so their sum is rounded once.
  const auto low = static_cast<int32_t>(offset % 65536);
  const auto high = static_cast<float>(offset - low);
  for (int32_t column = columns.begin; column < columns.end; column += kLanes) {
    Floats distance = magnitude(high + __builtin_convertvector(low - count_from(column), Floats));
    if (take_root) distance = square_root(distance);
    write(row + column, multiply_add(distance, splat(-slope), read(row + column)));
  }
}

constexpr int reversed(int lane) { return kLanes - 1 - lane; }

// Column c takes entry first + kStep * c of those from `offset` on, clamped into them.
template <class Type, int kStep>
void add_bias(float* row, Span columns, const Bias& bias, int64_t offset, int64_t first) {
  using Element = typename Type::Element;
  using Vector = typename Type::Vector;
  const Element* entries = static_cast<const Element*>(bias.data) + offset;
  const int64_t stride = bias.column_stride;
  const int64_t last = stride == 0 ? 0 : bias.last_column;
  const Floats scale = splat(bias.scale);
  for (int32_t column = columns.begin; column < columns.end; column += kLanes) {
    const int64_t low = kStep > 0 ? first + column : first - column - (kLanes - 1);
    Floats x;
    if (stride == 1 && low >= 0 && low + kLanes - 1 <= last) {
      x = Type::decode(read<Vector>(entries + low));
    } else if (low >= last || low + kLanes - 1 <= 0) {
      x = Type::decode(entries[(low >= last ? last : 0) * stride] - Vector{});
    } else {
      Element gathered[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        gathered[lane] = entries[clamp<int64_t>(low + lane, 0, last) * stride];
      }
      x = Type::decode(read<Vector>(gathered));
    }
    if constexpr (kStep < 0) x = shuffle<reversed>(x, x, EveryLane{});
    write(row + column, multiply_add(x, scale, read(row + column)));
  }
}

inline void add_biases(const Pairs& pairs, const Terms& terms, const RowPlace* places, int32_t i,
                       Span columns) {
  constexpr int32_t kRowsAhead = 4;
  float* row = pairs.s.row(i);
  for (int n = 0; n < kBiases; ++n) {
    const Bias& bias = terms.shared->biases[n];
    if (bias.data == nullptr) continue;
    with_type(terms.dtypes[n], [&]<class Type>(Type) {
      if (n == kRelativeBias) {
        const int64_t first = terms.shared->relative_center + places[i].position - pairs.first_key;
        return add_bias<Type, -1>(row, columns, bias, places[i].offsets[n], first);
      }
      if (bias.column_stride == 1 && i + kRowsAhead < pairs.rows) {
        constexpr int64_t kBytes = sizeof(typename Type::Element);
        const int64_t ahead = places[i + kRowsAhead].offsets[n] + pairs.first_key + columns.begin;
        prefetch(static_cast<const std::byte*>(bias.data) + ahead * kBytes,
                 columns.size() * kBytes);
      }
      add_bias<Type, 1>(row, columns, bias, places[i].offsets[n], pairs.first_key);
    });
  }
}

inline void apply_terms(const Pairs& tile, const Terms& terms, const RowPlace* places,
                        Matrix derivative) {
  const Pairs pairs = tile;
  const float scale = terms.scale;
  for (int32_t i = 0; i < pairs.rows; ++i) {
    float* row = pairs.s.row(i);
    const KeyBits seen = pairs.seen[i];
    const Span hull = seen.hull();
    const Span columns{hull.begin / kLanes * kLanes, round_up(hull.end, kLanes)};
    if (!columns.empty()) {
      if (terms.shared->softcap != 0) {
        cap_scores(row, columns, terms, derivative.data != nullptr ? derivative.row(i) : nullptr);
      } else {
        for (int32_t column = columns.begin; column < columns.end; column += kLanes) {
          write(row + column, read(row + column) * scale);
        }
      }
      if (terms.shared->slopes != nullptr) {
        add_alibi(row, columns, places[i].position - pairs.first_key, places[i].slope,
                  terms.square_root);
      }
      add_biases(pairs, terms, places, i, columns);
    }
    if (seen.is_full()) continue;
    for (int32_t column = pairs.columns.begin; column < pairs.columns.end; column += kLanes) {
      write(row + column, select_bits(seen.from(column), read(row + column), splat(-kInfinity)));
    }
  }
}

}  // namespace fulmen::cpu::FULMEN_ISA
