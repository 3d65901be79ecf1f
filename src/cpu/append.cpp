#include "cpu/append.hpp"

#include <array>
#include <bit>
#include <cstring>

#include "common/eight_bit.h"
#include "cpu/tiles.hpp"
#include "problem/layout.hpp"

namespace fulmen::cpu {
namespace {

// new_k, new_k_tail or new_v, and where it goes.
struct Part {
  Columns from;
  Columns to;
  const Scales& scales;
  Span columns;  // Of k, with its tail. Empty for v.
};

class Appender {
 public:
  Appender(const Problem& problem, const fulmen_arguments& arguments, const Kernels& kernels)
      : problem_(problem), arguments_(arguments), kernels_(kernels), inputs_(problem, arguments) {}

  void append(const TilePlace& place) const {
    const Problem& p = problem_;
    const fulmen_arguments& a = arguments_;
    const Tensor& k = inputs_.k;
    const std::array<Part, 3> parts{
        {{{p.new_k, a.new_k}, k.front, k.scales, {0, k.front.dim}},
         {{p.new_k_tail, a.new_k_tail}, k.tail, k.scales, {k.front.dim, p.qk_dim}},
         {{p.new_v, a.new_v}, inputs_.v.front, inputs_.v.scales, {}}}};
    const CachedKeys keys = k.cache.keys_of(place.sequence);
    for (int32_t token = place.tokens.begin; token < place.tokens.end; ++token) {
      const CacheSlot slot = k.cache.find(keys, keys.first_new + token);
      const int64_t position = inputs_.q.rotation.position(keys, place.sequence, token, false);
      for (const Part& part : parts) {
        for (int32_t head = 0; head < p.kv_heads && part.from.dim > 0; ++head) {
          move(part, part.from.row(place.extent.batch, place.extent.start + token, head),
               part.to.row(slot.page, slot.token, head), position,
               part.scales.at(place.sequence, head, 0));
        }
      }
    }
  }

 private:
  void move(const Part& part, std::byte* from, std::byte* to, int64_t position, float scale) const {
    const int32_t dim = part.from.dim;
    const Rotation& rotation = inputs_.q.rotation;
    if (part.from.dtype == part.to.dtype && !rotation.changes(part.columns)) {
      const int64_t bytes = element_bytes(part.to.dtype);
      const int32_t run = part.from.stride == 1 && part.to.stride == 1 ? dim : 1;
      for (int32_t d = 0; d < dim; d += run) {
        std::memcpy(to + d * part.to.stride * bytes, from + d * part.from.stride * bytes,
                    run * bytes);
      }
      return;
    }
    std::array<float, kMaxHeadDim> row;
    kernels_.load({&from, 1, part.from.dtype, dim, part.from.stride}, {row.data(), 0});
    if (rotation.changes(part.columns)) {
      rotation.apply(kernels_, row.data(), part.columns, position);
    }
    if (!is_eight_bit(part.to.dtype)) {
      return kernels_.store({row.data(), 0}, nullptr, {&to, 1, part.to.dtype, dim, part.to.stride});
    }
    const auto type = static_cast<EightBit>(part.to.dtype - FULMEN_FLOAT8_E4M3);
    for (int32_t d = 0; d < dim; ++d) {
      to[d * part.to.stride] =
          static_cast<std::byte>(code_of(type, std::bit_cast<uint32_t>(row[d] / scale)));
    }
  }

  const Problem& problem_;
  const fulmen_arguments& arguments_;
  const Kernels& kernels_;
  Inputs inputs_;
};

}  // namespace

void append(const Problem& problem, const fulmen_arguments& arguments, const Kernels& kernels) {
  if (!problem.appends() || is_empty(problem.new_k) || problem.sequences == 0) return;
  constexpr int32_t kTokens = 32;
  const Packing added = problem.cache(arguments).added;
  const bool packed = added.offsets != nullptr;
  const int64_t slots = packed ? packed_slots(added.tokens, added.sequences, kTokens)
                               : ceil_div(added.tokens, kTokens);
  const int64_t batch = problem.new_k.shape[kBatch];
  const Appender appender(problem, arguments, kernels);
  const Crew crew = choose_crew(problem, batch * added.tokens / kTokens);
  for_each_task(crew, arguments, batch * slots, [&](int32_t /*worker*/, int64_t task) {
    appender.append(place_of_slot(packed, added, static_cast<int32_t>(task / slots),
                                  static_cast<int32_t>(task % slots), kTokens));
  });
}

}  // namespace fulmen::cpu
