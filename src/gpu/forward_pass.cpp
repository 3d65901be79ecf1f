#include "gpu/forward_pass.hpp"

namespace fulmen::gpu {

ForwardPass::ForwardPass(const Problem& description, Abilities abilities)
    : Pass(description, abilities) {}

int64_t ForwardPass::query_slots(int tile) const {
  const Problem& p = problem();
  if (!p.has_cache() || !p.is_packed()) return slots(p.queries, tile);
  const int32_t long_sequences = lesser(p.sequences, p.queries / (short_queries_ + 1));
  return greater<int64_t>(packed_slots(p.queries, long_sequences, tile), 1);
}

CacheParameters ForwardPass::cache_parameters(const fulmen_arguments& a) const {
  const Problem& p = problem();
  if (!p.has_cache()) return {};
  return {.cache = p.cache(a),
          .rows = cache_rows(a),
          .has_codes = k().has_codes(),
          .code = k().has_codes() ? code_of_dtype(p.kv_dtype) : EightBit{},
          .short_queries = short_queries_};
}

void ForwardPass::load_kernels(const DeviceScope& scope) const { load_forward(scope); }

void ForwardPass::attend(const fulmen_arguments& a, uint32_t* counter) const {
  forward(a, counter);
}

}  // namespace fulmen::gpu
