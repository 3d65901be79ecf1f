#include "gpu/append.hpp"

#include "gpu/features.hpp"
#include "gpu/helper_programs.hpp"
#include "problem/layout.hpp"

namespace fulmen::gpu {
namespace {

constexpr int64_t kPagesOfCheck = 128;
constexpr int64_t kEnoughChecks = 4096;

}  // namespace

Appender::Appender(const Problem& problem, const DeviceProperties& device, const Operand& q,
                   bool reports)
    : problem_(problem), device_(device), q_(q), reports_(reports) {
  if (!is_needed(false)) return;
  const int64_t heads = greater(problem.heads, problem.kv_heads);
  countable({heads, greater(problem.qk_dim, problem.v_dim)}, "elements in a token");
}

bool Appender::is_needed(bool has_status) const {
  return problem_.sequences > 0 &&
         (problem_.appends() || problem_.has_rotary() || (has_status && reports_));
}

void Appender::load(const DeviceScope& scope) const {
  if (!is_needed(true)) return;
  kernel_ = load_kernel(scope, helper_for(problem_, append_program, device_), "fulmen_append",
                        kUtilityThreads, 0);
}

void Appender::add(AppendParameters& parameters, Move move, const fulmen_layout& from) const {
  if (!is_present(from) || is_empty(from)) return;
  const auto bytes = [](int32_t dtype) { return static_cast<int>(element_bytes(dtype)); };
  move.heads = static_cast<int32_t>(from.shape[kHead]);
  move.has_vectors =
      is_made_of_vectors(move.from, bytes(from.dtype)) &&
      is_made_of_vectors(move.to, bytes(move.is_query ? problem_.dtype : problem_.kv_dtype));
  const int32_t pieces = move.heads * (move.to.dim / (move.has_vectors ? kCopyVector : 1));
  move.slices = ceil_div(pieces, kAppendPieces);
  move.jobs = from.shape[kBatch] * from.shape[kToken] * move.slices;
  parameters.moves[parameters.move_count++] = move;
  parameters.jobs += move.jobs;
}

void Appender::add_new_tokens(AppendParameters& parameters, const fulmen_arguments& a) const {
  const Problem& p = problem_;
  Move move{};
  move.from = Operand::callers(p.new_v, a.new_v);
  move.to = Operand::callers(p.v, a.v);
  move.scales = head_scales(p.v_scales, a.v_scales);
  add(parameters, move, p.new_v);

  move.from = Operand::callers(p.new_k, a.new_k);
  move.to = Operand::callers(p.k, a.k);
  move.scales = head_scales(p.k_scales, a.k_scales);
  move.rotates = p.has_rotary();
  add(parameters, move, p.new_k);

  move.first_column = move.from.dim;
  move.from = Operand::callers(p.new_k_tail, a.new_k_tail);
  move.to = Operand::callers(p.k_tail, a.k_tail);
  add(parameters, move, p.new_k_tail);
}

void Appender::add_queries(AppendParameters& parameters, const fulmen_arguments& a) const {
  const Problem& p = problem_;
  const auto [front, tail] = q_.parts_of_copy(a.workspace);
  Move move{};
  move.is_query = move.rotates = true;
  move.from = Operand::callers(p.q, a.q);
  move.to = front;
  add(parameters, move, p.q);

  move.first_column = move.from.dim;
  move.from = Operand::callers(p.q_tail, a.q_tail);
  move.to = tail;
  add(parameters, move, p.q_tail);
}

void Appender::run(const fulmen_arguments& a) const {
  if (!is_needed(a.status != nullptr)) return;
  const Problem& p = problem_;
  AppendParameters parameters{};
  parameters.cache = p.cache(a);
  parameters.rotary = p.rotary(a);
  parameters.queries = p.query_packing(a);
  parameters.element = element_of(p);
  parameters.table_element = element_of_dtype(p.rotary_cos.dtype);
  parameters.takes_codes = is_eight_bit(p.dtype);
  parameters.holds_codes = is_eight_bit(p.kv_dtype);
  if (parameters.holds_codes) parameters.code = code_of_dtype(p.kv_dtype);
  add_new_tokens(parameters, a);
  if (p.has_rotary() && q_.is_repacked()) add_queries(parameters, a);
  if (a.status != nullptr) {
    const int64_t parts = ceil_div<int64_t>(parameters.cache.columns, kPagesOfCheck);
    parameters.status = a.status;
    parameters.check_parts =
        static_cast<int32_t>(greater<int64_t>(lesser(parts, kEnoughChecks / p.sequences), 1));
    parameters.jobs += int64_t{p.sequences} * parameters.check_parts;
  }
  if (parameters.jobs == 0) return;
  launch(kernel_, utility_blocks(device_, lesser(parameters.jobs, kMaxExtent) * 32), a.stream,
         &parameters);
}

}  // namespace fulmen::gpu
