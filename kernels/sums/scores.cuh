// Computes tiles of P, or of dS = P (Z dP - delta), once more, and sums them into one result.
//
// Both products go through one ring of stages, a slice of their depth at a time, so the kernel
// takes any head dims. docs/gpu-helpers.md explains the tiles.
#pragma once

#include "common/gather.cuh"
#include "common/hooks.cuh"
#include "hopper/mma.cuh"
#include "portable/fma.cuh"
#include "sums/totals.cuh"

namespace fulmen::sums {

using portable::Tile;
using portable::Window;

constexpr Features kFeatures = kConfig.features;
constexpr int kSliceColumns = kSliceBytes / bytes_of(kElement);
constexpr Element kBiasElement =
    kFeatures.biases[0] == BiasType::kFloat16 ? Element::kFloat16 : Element::kBfloat16;

struct alignas(kConfig.wgmma ? 1024 : 128) Stage {
  Tile<kElement, kSide, kSliceColumns> left;
  Tile<kElement, kWarpKeys, kSliceColumns> right[kSide / kWarpKeys];
};

template <Shape kShape>
struct Extra {};
template <>
struct Extra<Shape::kBiasTile> {
  Tile<kBiasElement, kSide, kSide> bias;
};
template <>
struct Extra<Shape::kTable> {
  TableRun run;
};

template <Shape kShape>
struct Shared : Extra<kShape> {
  union {
    Stage stages[kStages];
    Square square;
  };
  // A step has at least one stage, so no more steps than stages are ever in flight.
  RowTerms terms[kStages][kSide];
  StepList steps;
};
static_assert(sizeof(Shared<kConfig.shape>) <= kConfig.shared_bytes());

// A template, so that a branch that is not taken may name what its Shared lacks.
template <Shape kShape>
class Block {
 public:
  FULMEN_INLINE explicit Block(const ScoreParameters& p) : p_(p) {}

  FULMEN_INLINE void run() {
    StepList& steps = shared().steps;
    const bool is_lister = ptx::warp() == 0;
    if (is_lister) steps.start(p_);
    if constexpr (kShape == Shape::kTable) shared().run.clear();
    for (bool is_last = false; !is_last;) {
      if (is_lister) steps.refill(p_);
      __syncthreads();
      is_last = steps.is_last();
      if (steps.size() > 0) sum_listed_steps();
      __syncthreads();
    }
    if constexpr (kShape == Shape::kTable) {
      shared().run.finish(p_, steps.job(), ends_);
    } else {
      store_tile(p_, steps.job(), shared().square, sums_);
    }
  }

 private:
  FULMEN_INLINE static Shared<kShape>& shared() { return ptx::dynamic_shared<Shared<kShape>>(); }

  FULMEN_INLINE void sum_listed_steps() {
    if constexpr (kShape == Shape::kBiasTile) load_bias_tile();
    loading_step_ = loading_slice_ = stage_ = 0;
    ROLLED
    for (int stage = 0; stage < kStages - 1; ++stage) load_next_slice(stage);
    ROLLED
    for (int n = 0; n < agreed(shared().steps.size()); ++n) {
      const Step& step = shared().steps[n];
      const RowTerms* terms = shared().terms[n % kStages] + warp_query();
      Scores s[kBands] = {};
      Scores dp[kBands] = {};
      start_product(s, p_.qk_slices);
      finish_product(s);
      if constexpr (kConfig.wgmma) start_product(dp, p_.slices - p_.qk_slices);
      UNROLLED
      for (int band = 0; band < kBands; ++band) to_weights(s[band], band, step, terms);
      if constexpr (kConfig.backward) {
        if constexpr (!kConfig.wgmma) start_product(dp, p_.slices - p_.qk_slices);
        finish_product(dp);
        UNROLLED
        for (int band = 0; band < kBands; ++band)
          add_gradient(s[band], dp[band], band, step, terms);
      } else {
        s[0].for_each([&](int row, int n, float weight) { sums_[0].at(row, n) += weight; });
      }
      if constexpr (kShape == Shape::kTable) {
        shared().run.add(p_, shared().steps.job(), step, sums_, ends_);
        sums_[0].clear();
      }
    }
  }

  // dbias has the bias's shape, so all of a block's steps have the same tile of it.
  FULMEN_INLINE void load_bias_tile() {
    const Bias& bias = p_.features.terms.biases[0];
    const Step& step = shared().steps[0];
    const Window<kBiasElement> window{
        static_cast<uint16_t*>(const_cast<void*>(bias.data)) + bias.offset_of(step.head),
        bias.query_stride, bias.last_query + 1, bias.last_column + 1};
    portable::start_load<kThreads>(shared().bias, window, step.first_query, step.first_key);
  }

  FULMEN_INLINE void gather_keys(Stage& stage, const Step& step, int column) const {
    constexpr int kRows = kWarpKeys / (kThreads / 32);
    const CachedKeys keys = p_.cache.keys_of(step.head.sequence);
    const int first_row = ptx::warp() * kRows;
    const int32_t key = step.first_key + first_row;
    CacheSlot slot[1];
    find_slots(slot, p_.cache, keys, key + ptx::lane() % kRows);
    using Keys = Tile<kElement, kWarpKeys, kSliceColumns>;
    start_gather<false>(Gather<kElement, false, kRows, Keys>(stage.right[0], first_row),
                        p_.cache_rows, column, step.head.index / p_.geometry.group, slot[0],
                        keys.slots.size() - key);
  }

  // Commits a group even after the last slice, so that the waits can count.
  FULMEN_INLINE void load_next_slice(int into) {
    if (loading_step_ < shared().steps.size()) {
      const Step& step = shared().steps[loading_step_];
      const int product = kConfig.backward && loading_slice_ >= p_.qk_slices ? 1 : 0;
      const int column = (loading_slice_ - product * p_.qk_slices) * kSliceColumns;
      const auto window = [&](int side, int rows) {
        const Rows& tensor = p_.factors[product][side];
        return Window<kElement>{step.factors[product][side], tensor.token_stride, rows, tensor.dim};
      };
      const auto left = window(0, step.head.queries.length - step.first_query);
      const auto right = window(1, step.head.keys.length - step.first_key);
      Stage& stage = shared().stages[into];
      portable::start_load<kThreads>(stage.left, left, 0, column);
      if constexpr (kConfig.cached) gather_keys(stage, step, column);
      UNROLLED
      for (int i = 0; !kConfig.cached && i < kSide / kWarpKeys; ++i) {
        portable::start_load<kThreads>(stage.right[i], right, i * kWarpKeys, column);
      }
      if (const auto row = static_cast<int>(threadIdx.x); loading_slice_ == 0 && row < kSide) {
        ptx::start_copy(ptx::shared_address(&shared().terms[loading_step_ % kStages][row]),
                        step.terms + row, row < left.rows);
      }
      if (++loading_slice_ == p_.slices) loading_slice_ = 0, ++loading_step_;
    }
    ptx::commit_copies();
  }

  FULMEN_INLINE void start_product(Scores (&result)[kBands], int slices) {
    ROLLED
    for (int slice = 0; slice < slices; ++slice) {
      finish_product(result);
      ptx::wait_for_copies<kStages - 2>();
      if constexpr (kConfig.wgmma) ptx::publish_to_async_proxy();
      // Every warp has now also finished with the stage before this one.
      __syncthreads();
      const Stage& stage = shared().stages[stage_];
      const auto& right = stage.right[agreed(warp_key()) / kWarpKeys];
      if constexpr (kConfig.wgmma) {
        using hopper::Tile;
        UNROLLED
        for (int band = 0; band < kBands; ++band) {
          hopper::start_product_with_transpose<kElement, true>(
              result[band], reinterpret_cast<const Tile<kSide, kSliceColumns>&>(stage.left),
              band * kBandStride, reinterpret_cast<const Tile<kWarpKeys, kSliceColumns>&>(right));
        }
      }
      load_next_slice(stage_ == 0 ? kStages - 1 : stage_ - 1);
      if constexpr (!kConfig.wgmma) {
        portable::add_product_with_transpose(result, stage.left, warp_query(), right);
      }
      stage_ = stage_ == kStages - 1 ? 0 : stage_ + 1;
    }
  }

  FULMEN_INLINE static void finish_product(Scores (&result)[kBands]) {
    if constexpr (kConfig.wgmma) {
      ptx::wait_for_mma<0>();
      UNROLLED
      for (int band = 0; band < kBands; ++band) hopper::pin(result[band]);
    }
  }

  // A value that the whole warp has. Beside a wgmma, the compiler must know that.
  FULMEN_INLINE static int agreed(int x) { return kConfig.wgmma ? ptx::uniform(x) : x; }

  FULMEN_INLINE auto hooks(int band, const Step& step) const {
    return Hooks<kFeatures, kWarpKeys, false>(p_.features, step.head,
                                              step.first_query + warp_query() + band * kBandStride,
                                              step.first_key + warp_key());
  }

  FULMEN_INLINE void add_held_bias(Scores& s, int band) const {
    const auto& tile = shared().bias;
    const int lane = opaque_lane();
    const uint32_t start = tile.address(warp_query() + lane % 16, warp_key() / 8 + lane / 16);
    Operand<kWarpKeys> bias;
    UNROLLED
    for (int i = 0; i < bias.kSize; i += 4) {
      ptx::load_matrices<false>(&bias.x[i], tile.moved(start, band * kBandStride, i / 2));
    }
    const float scale = p_.features.terms.biases[0].scale;
    s.for_each(
        [&](int row, int n, float& x) { x = fmaf(widen<kBiasElement>(bias, row, n), scale, x); });
  }

  // Each score is rounded as the forward pass rounds it.
  FULMEN_INLINE void to_weights(Scores& s, int band, const Step& step,
                                const RowTerms* terms) const {
    hooks(band, step).scale_and_cap(s, p_.scale);
    if constexpr (kShape == Shape::kBiasTile) {
      hooks(band, step).add_terms(s, [&] { add_held_bias(s, band); });
    } else {
      hooks(band, step).add_terms(s);
    }
    to_exponents(s, {terms[band * kBandStride + row_in_warp(0)],
                     terms[band * kBandStride + row_in_warp(1)]});
    // After the statistics, so that a row of NaN still has 0 where it has no score.
    if (step.needs_band) hide_outside_band(s, band, step);
    if (kFeatures.mapped && step.needs_forms)
      keep_only(s, hooks(band, step).shown(), -ptx::infinity());
    s.for_each([](int /*row*/, int /*n*/, float& x) { x = ptx::exp2(x); });
  }

  // As in records.cuh, a large maximum is subtracted exactly, and a clamp then holds the weights to
  // 1 if it came from other roundings. Only the tile that is built for speed has the fused form.
  FULMEN_INLINE static void to_exponents(Scores& s, const RowTerms (&rows)[2]) {
    if (kShape != Shape::kBiasTile ||
        ptx::any(fmaxf(fabsf(rows[0].max), fabsf(rows[1].max)) > kLargeScore)) {
      s.for_each([&](int row, int /*n*/, float& x) {
        const float difference = x - rows[row].max;
        x = fmaf(difference > 0.0F ? 0.0F : difference, kLog2E, -rows[row].log_sum);
      });
    } else {
      s.for_each([&](int row, int /*n*/, float& x) {
        x = fmaf(x, kLog2E, -fmaf(rows[row].max, kLog2E, rows[row].log_sum));
      });
    }
  }

  FULMEN_INLINE void hide_outside_band(Scores& s, int band, const Step& step) const {
    const Extent& queries = step.head.queries;
    const Band rule = p_.geometry.band.resolve(queries.length, step.head.keys.length);
    const bool ranges = !kFeatures.mapped && has_ranges(p_.geometry);
    const int first_key = step.first_key + warp_key();
    UNROLLED
    for (int row = 0; row < 2; ++row) {
      const int query = step.first_query + warp_query() + band * kBandStride + row_in_warp(row);
      const Span keys = visible_keys(ranges, p_.geometry, rule, queries, query);
      const bool sees_none = query >= queries.length || keys.empty();
      hide_outside(s, row,
                   sees_none ? Span{0, 0} : Span{keys.begin - first_key, keys.end - first_key});
    }
  }

  // A weight of 0 adds nothing, whatever its key's value holds.
  FULMEN_INLINE void add_gradient(Scores& weights, Scores& dp, int band, const Step& step,
                                  const RowTerms* terms) {
    float factor = 1.0F;
    if constexpr (kFeatures.has_dropout()) {
      keep_only(dp, hooks(band, step).kept(p_.geometry.heads), 0.0F);
      factor = p_.features.dropout.scale;
    }
    const float deltas[2] = {terms[band * kBandStride + row_in_warp(0)].delta,
                             terms[band * kBandStride + row_in_warp(1)].delta};
    sums_[band].for_each([&](int row, int n, float& sum) {
      const float weight = weights.at(row, n);
      if (weight != 0.0F) sum = fmaf(weight, fmaf(dp.at(row, n), factor, -deltas[row]), sum);
    });
  }

  const ScoreParameters& p_;
  Scores sums_[kBands] = {};
  TableRun::Ends ends_{};
  int loading_step_ = 0;
  int loading_slice_ = 0;
  int stage_ = 0;
};

extern "C" __global__ __launch_bounds__(kThreads, 1) void fulmen_sum_scores(
    const __grid_constant__ ScoreParameters p) {
  Block<kConfig.shape>(p).run();
}

}  // namespace fulmen::sums
