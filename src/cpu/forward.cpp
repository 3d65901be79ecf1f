// The plan of the forward pass.
#include "cpu/forward.hpp"

#include "cpu/append.hpp"
#include "cpu/pages.hpp"
#include "cpu/passes.hpp"
#include "cpu/score_sums.hpp"

namespace fulmen::cpu {
namespace {

using forward::Tiling;

// Larger tiles copy k and v less often; smaller ones give more threads something to do.
Tiling choose_tiling(const Problem& problem) {
  constexpr int64_t kPlenty = 64;
  constexpr int64_t kEnough = 32;
  constexpr int32_t kInvariantSplits = 16;
  const auto tiles = [&](int32_t rows) {
    return WorkList::most_tiles(problem, Along::kRows, rows_per_tile(problem, rows));
  };
  const int32_t keys = clamp(problem.most_keys, 1, kWindow);
  const int32_t most_splits = std::max(problem.most_keys / forward::kKeysPerSplit, 1);
  if (problem.batch_invariant != 0) {
    // Each limit here binds only where no sequence could reach it.
    const int32_t splits = std::min(most_splits, kInvariantSplits);
    return {rows_per_tile(problem, 128), keys, splits, splits > 1 && tiles(128) <= kEnough};
  }
  int32_t rows = 256;
  if (tiles(rows) < kPlenty || problem.qk_dim + problem.v_dim > 256) rows = 128;
  if (tiles(rows) < kEnough) rows = 64;
  int64_t splits = 1;
  if (tiles(rows) > 0 && tiles(rows) <= kEnough) {
    splits = std::min<int64_t>(most_splits, 2 * kPlenty / tiles(rows));
  }
  return {rows_per_tile(problem, rows), keys, static_cast<int32_t>(splits), splits > 1};
}

class ForwardPlan final : public PassPlan {
 public:
  ForwardPlan(const Problem& problem, const Kernels& kernels)
      : PassPlan(problem, kernels),
        tiling_(choose_tiling(problem)),
        weights_(problem, kernels, ScoreSums::Kind::kWeights, problem.weights, 1, layout_) {
    const int64_t tiles = WorkList::most_tiles(problem, Along::kRows, tiling_.rows);
    crew_ = choose_crew(problem, tiling_.shares ? tiles * tiling_.splits : tiles);
    scratch_bytes_ = forward::scratch_bytes(problem, kernels, tiling_);
    scratch_ = layout_.reserve({crew_.workers, scratch_bytes_});
    table_ = layout_.reserve({WorkList::table_entries(problem), sizeof(int64_t)});
    if (tiling_.shares) {
      partials_ = layout_.reserve({problem.batch, problem.queries, problem.heads, tiling_.splits,
                                   forward::kPartialOut + problem.v_dim, sizeof(float)});
    }
    if (is_present(problem.weights)) {
      terms_ = layout_.reserve({problem.batch, problem.queries, problem.heads, sizeof(RowTerms)});
    }
  }

  PlanSummary summary() const override {
    const std::string splits =
        tiling_.splits > 1 ? concat(", ", tiling_.splits, " key splits") : "";
    return {"cpu", concat(kernels_.name, " forward", splits, ", ", describe(crew_)), "",
            tokens_in(problem(), tiling_.rows), tiling_.keys};
  }

  void run(const fulmen_arguments& arguments) const override {
    append(problem(), arguments, kernels_);
    const Extras extras = prepare_extras(arguments);
    const forward::Job job{
        extras, tiling_, workspace_at<float>(arguments, partials_),
        is_present(problem().weights) ? workspace_at<RowTerms>(arguments, terms_) : nullptr};
    const WorkList tiles(problem(), arguments, Along::kRows, tiling_.rows,
                         workspace_at<int64_t>(arguments, table_));
    const auto arena = [&](int32_t worker) {
      return Arena(workspace_at<float>(arguments, scratch_ + worker * scratch_bytes_));
    };
    touch_pages(crew_, arguments, {{problem().out, arguments.out}});
    // Under a causal mask the last tiles are the longest, so they go first.
    const int64_t tasks = tiles.size() * (tiling_.shares ? tiling_.splits : 1);
    for_each_task(crew_, arguments, tasks, [&](int32_t worker, int64_t task) {
      const Tile tile = tiles.at(tiles.size() - 1 - task % tiles.size());
      const auto split = static_cast<int32_t>(task / tiles.size());
      if (split < forward::count_splits(problem(), tiling_, tile.segment)) {
        forward::attend(job, tile, split, arena(worker));
      }
    });
    if (tiling_.shares) {
      for_each_task(crew_, arguments, tiles.size(), [&](int32_t worker, int64_t task) {
        const Tile tile = tiles.at(task);
        if (forward::count_splits(problem(), tiling_, tile.segment) > 1) {
          forward::merge(job, tile, arena(worker));
        }
      });
    }
    weights_.run(extras, job.terms, arguments.weights);
  }

 private:
  Tiling tiling_;
  ScoreSums weights_;
  Crew crew_{};
  int64_t scratch_bytes_ = 0;  // Of each worker.
  size_t scratch_ = 0;
  size_t table_ = 0;
  size_t partials_ = 0;
  size_t terms_ = 0;
};

}  // namespace

std::unique_ptr<Plan> make_forward_plan(const Problem& problem, const Kernels& kernels) {
  return std::make_unique<ForwardPlan>(problem, kernels);
}

}  // namespace fulmen::cpu
