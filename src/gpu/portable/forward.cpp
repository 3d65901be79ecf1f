// Plans and launches the forward kernel.

#include "gpu/forward_pass.hpp"
#include "gpu/portable/plan.hpp"
#include "gpu/portable/programs.hpp"

namespace fulmen::portable {
namespace {

class Forward final : public gpu::ForwardPass {
 public:
  explicit Forward(const Problem& description)
      : ForwardPass(description),
        config_(forward_config(structure_of(problem()), device())),
        program_(program_of(config_, device())),
        v_slices_(ceil_div(problem().v_dim, config_.v_dim)) {
    if (!has_work()) return;
    const Problem& p = problem();
    const int64_t tiles = query_slots(config_.query_tile());
    items_ = countable({p.batch, p.heads, tiles, v_slices_}, "tiles of queries");
    // Two waves of blocks in the last section let all SMs end together.
    const int64_t wave = int64_t{multiprocessors()} * config_.resident_blocks;
    sections_ = make_sections(int64_t{p.batch} * p.heads, p.group(), tiles,
                              gpu::is_uneven(p) ? ceil_div(2 * wave, tiles) : 0);
  }

  PlanSummary summary() const override {
    return {"portable", kernel_name(program_), repacked(), config_.query_tile(), config_.key_tile};
  }

 private:
  void load_forward(const gpu::DeviceScope& scope) const override {
    kernel_ = gpu::load_kernel(scope, program_, "fulmen_portable_forward", config_.threads(),
                               config_.shared_bytes());
  }

  void forward(const fulmen_arguments& a, uint32_t* /*counter*/) const override {
    const float scale = problem().scale;
    const bool is_fused = is_fusable(scale) && !config_.features.has_terms();
    const ForwardParameters parameters{.q = q().kernels(a.q, a.workspace),
                                       .k = k().kernels(a.k, a.workspace),
                                       .v = v().kernels(a.v, a.workspace),
                                       .out = out().kernels(a.out, a.workspace),
                                       .statistics = statistics(a),
                                       .geometry = geometry(a),
                                       .sections = sections_,
                                       .v_slices = v_slices_,
                                       .scale_before_mask = is_fused ? 1.0F : scale,
                                       .scale_in_exponent = is_fused ? scale : 1.0F,
                                       .features = feature_parameters(a),
                                       .cached = cache_parameters(a),
                                       .items = items_,
                                       .moved = problem().moved(a)};
    gpu::launch(kernel_, grid_of(config_, items_, multiprocessors()), a.stream, &parameters);
  }

  ForwardConfig config_;
  gpu::Program program_;
  int32_t v_slices_;
  uint32_t items_ = 0;
  Sections sections_{};
  mutable gpu::Kernel kernel_;
};

}  // namespace

std::unique_ptr<Plan> make_forward(const Problem& problem) {
  return std::make_unique<Forward>(problem);
}

}  // namespace fulmen::portable
