// Plans and launches the forward kernel.

#include "gpu/hopper/pass.hpp"
#include "gpu/hopper/programs.hpp"

namespace fulmen::hopper {
namespace {

// Of K and V in one section. L2 holds 50 MB, but keeps what all SMs read in both of its halves.
constexpr int64_t kSectionBytes = 16 << 20;

class Forward final : public Pass {
 public:
  explicit Forward(const Problem& description)
      : Pass(description), config_(forward_config(problem())), program_(program_of(config_)) {
    if (!has_work()) return;
    const Problem& p = problem();
    const int64_t tiles = slots(p.queries, config_.query_tile());
    tickets_ = countable({p.batch, p.heads, tiles}, "tiles of queries");
    const int64_t head_bytes = int64_t{p.keys} * (p.qk_dim + p.v_dim) * 2;
    const int64_t kv_heads = is_uneven(p) ? greater<int64_t>(kSectionBytes / head_bytes, 1) : 1;
    sections_ = make_sections(int64_t{p.batch} * p.heads, kv_heads * p.group(), tiles);
  }

  PlanSummary summary() const override {
    return {"hopper", program_.name, repacked(), config_.query_tile(), config_.key_tile};
  }

 private:
  void load_kernels(const gpu::DeviceScope& scope) const override {
    kernel_ = gpu::load_kernel(scope, program_, "fulmen_forward", config_.threads(), kSharedBytes);
  }

  void attend(const fulmen_arguments& a, uint32_t* counter) const override {
    const ForwardParameters parameters{
        .q = map_of(q(), a.q, a.workspace, config_.query_tile()),
        .k = map_of(k(), a.k, a.workspace, config_.key_tile),
        .v = map_of(v(), a.v, a.workspace, config_.key_tile),
        .out_map =
            config_.staged_output ? map_of(out(), a.out, a.workspace, kWarpRows) : TensorMap{},
        .out = out().kernels(a.out, a.workspace),
        .statistics = statistics(a),
        .geometry = geometry(a),
        .sections = sections_,
        .tickets = {counter, tickets_},
        .scale = problem().scale,
        .features = feature_parameters(a),
        .bias = config_.staged_bias ? map_of_bias(problem(), a.bias, config_.query_tile())
                                    : TensorMap{}};
    gpu::launch(kernel_, blocks_for(tickets_), a.stream, &parameters);
  }

  ForwardConfig config_;
  gpu::Program program_;
  uint32_t tickets_ = 0;
  Sections sections_{};
  mutable gpu::Kernel kernel_;
};

}  // namespace

std::unique_ptr<Plan> make_forward(const Problem& problem) {
  return std::make_unique<Forward>(problem);
}

}  // namespace fulmen::hopper
