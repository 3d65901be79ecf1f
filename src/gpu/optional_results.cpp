#include "gpu/optional_results.hpp"

#include "gpu/features.hpp"
#include "gpu/helper_programs.hpp"
#include "problem/layout.hpp"

namespace fulmen::gpu {
namespace {

constexpr int64_t kRowsOfSinkPart = 2048;
constexpr int64_t kEnoughSinkBlocks = 1024;

bool has_elements(const fulmen_layout& layout) { return is_present(layout) && !is_empty(layout); }

}  // namespace

bool OptionalResults::are_wanted(const Problem& p, bool with_dbias) {
  return has_elements(p.weights) || (with_dbias && has_elements(p.dbias)) ||
         has_elements(p.dbias2) || has_elements(p.drelative_bias) || has_elements(p.dsinks);
}

OptionalResults::OptionalResults(const Problem& problem, bool with_dbias,
                                 const DeviceProperties& device, WorkspaceLayout& workspace)
    : problem_(problem),
      device_(device),
      terms_offset_(workspace.reserve(
          {problem.batch, problem.heads, problem.queries, sizeof(sums::RowTerms)})) {
  const Problem& p = problem;
  const auto room_for = [&](const fulmen_layout& statistic) -> std::optional<size_t> {
    if (p.is_backward() || is_present(statistic)) return std::nullopt;
    return workspace.reserve({p.batch, p.heads, p.queries, sizeof(float)});
  };
  max_offset_ = room_for(p.row_max);
  sum_offset_ = room_for(p.row_sum);

  const std::array<ScoreSum::Result, 4> results{
      {{&fulmen_problem::weights, &fulmen_arguments::weights, 1},
       {&fulmen_problem::dbias, &fulmen_arguments::dbias, p.bias_scale},
       {&fulmen_problem::dbias2, &fulmen_arguments::dbias2, p.bias2_scale},
       {&fulmen_problem::drelative_bias, &fulmen_arguments::drelative_bias, 1}}};
  for (const ScoreSum::Result& result : results) {
    if (!with_dbias && result.layout == &fulmen_problem::dbias) continue;
    if (has_elements(p.*result.layout)) score_sums_.emplace_back(result, p, device, workspace);
  }

  if (!has_elements(p.dsinks)) return;
  const int64_t parts = lesser(ceil_div(int64_t{p.batch} * p.queries, kRowsOfSinkPart),
                               ceil_div<int64_t>(kEnoughSinkBlocks, p.heads));
  const fulmen_layout over_scores{.dtype = FULMEN_FLOAT32,
                                  .rank = 4,
                                  .unaligned = 0,
                                  .shape = {1, p.heads, 1, 1},
                                  .strides = {0, p.dsinks.strides[0], 0, 0}};
  dsinks_.emplace(over_scores, 1.0F, static_cast<int32_t>(parts), workspace);
}

void OptionalResults::complete(Statistics& statistics, void* workspace) const {
  const auto at = [&](size_t offset) {
    return RowValues{reinterpret_cast<float*>(static_cast<char*>(workspace) + offset),
                     int64_t{problem_.heads} * problem_.queries, problem_.queries, 1};
  };
  if (max_offset_) statistics.max = at(*max_offset_);
  if (sum_offset_) statistics.sum = at(*sum_offset_);
}

void OptionalResults::load(const DeviceScope& scope) const {
  kernels_ = RowKernels::load(scope, device_, problem_);
  for (const ScoreSum& sum : score_sums_) sum.load(scope, device_);
}

void OptionalResults::run(const Inputs& in, const fulmen_arguments& a) const {
  auto* terms = reinterpret_cast<sums::RowTerms*>(static_cast<char*>(a.workspace) + terms_offset_);
  // The sinks have a gradient even where there are no keys.
  if (has_scores(problem_) || dsinks_) write_row_terms(in, terms, a.stream);
  if (dsinks_) sum_sinks(*dsinks_, terms, a);

  const int32_t columns = sums::kSliceBytes / bytes_of(element_of(problem_));
  const int32_t qk_slices = ceil_div(in.q.dim, columns);
  const sums::ScoreParameters parameters{.factors = {{in.q, in.k}, {in.dout, in.v}},
                                         .qk_slices = qk_slices,
                                         .slices = qk_slices + ceil_div(in.dout.dim, columns),
                                         .terms = terms,
                                         .geometry = in.geometry,
                                         .features = in.features,
                                         .scale = problem_.scale,
                                         .axes = {},
                                         .to = {},
                                         .cache = problem_.cache(a),
                                         .cache_rows = in.cache_rows};
  for (const ScoreSum& sum : score_sums_) sum.run(kernels_, parameters, a);
}

void OptionalResults::write_row_terms(const Inputs& in, sums::RowTerms* terms, void* stream) const {
  const Problem& p = problem_;
  const sums::RowParameters parameters{.out = in.out,
                                       .dout = in.dout,
                                       .element = element_of(p),
                                       .statistics = in.statistics,
                                       .dlse = in.dlse,
                                       .queries = in.geometry.queries,
                                       .batch = p.batch,
                                       .heads = p.heads,
                                       .terms = terms};
  const int64_t warps = int64_t{ceil_div(p.queries, 32)} * p.batch * p.heads;
  launch(kernels_.row_terms, utility_blocks(device_, warps * 32), stream, &parameters);
}

void OptionalResults::sum_sinks(const Sum& sum, const sums::RowTerms* terms,
                                const fulmen_arguments& a) const {
  const Problem& p = problem_;
  const sums::SinkParameters parameters{.terms = terms,
                                        .sinks = a.sinks,
                                        .sink_stride = p.sinks.strides[0],
                                        .batch = p.batch,
                                        .heads = p.heads,
                                        .tokens = p.queries,
                                        .parts = sum.parts(),
                                        .to = sum.target(a.dsinks, a.workspace)};
  launch(kernels_.sum_sinks, p.heads * sum.parts(), a.stream, &parameters);
  sum.finish(kernels_, a.dsinks, a);
}

}  // namespace fulmen::gpu
