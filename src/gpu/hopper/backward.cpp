// Plans and launches the three backward kernels.

#include "gpu/hopper/backward_pass.hpp"
#include "gpu/hopper/programs.hpp"

namespace fulmen::hopper {
namespace {

// Key tiles that start at different times share Q, dO and the sums of dQ only through L2. Above
// this size for one KV head, walking in step as pairs do is the faster.
constexpr int64_t kPairingBytes = 8 << 20;

class Backward final : public BackwardPass {
 public:
  explicit Backward(const Problem& description)
      : BackwardPass(description),
        config_(backward_config(problem())),
        program_(program_of(config_)) {
    if (!has_work()) return;
    const Problem& p = problem();
    query_slots_ = slots(p.queries, config_.query_tile);
    records_ = countable({p.batch, p.heads, query_slots_}, "tiles of queries");
    records_offset_ = reserve({records_, config_.record_bytes()});
    if (p.keys > config_.key_tile()) {
      dq_sums_offset_ = reserve({records_, config_.query_tile, config_.qk_dim, sizeof(float)});
    }
    plan_tickets();
  }

  PlanSummary summary() const override {
    return {"hopper", program_.name, repacked(), config_.query_tile, config_.key_tile()};
  }

 private:
  void plan_tickets() {
    const Problem& p = problem();
    const int64_t tiles = slots(p.keys, config_.key_tile());
    const int64_t units = countable({p.batch, p.kv_heads, tiles}, "tiles of keys") / tiles;
    const int64_t pairs = ceil_div<int64_t>(tiles, 2);

    // The last units go longest first as one section, so that all blocks end together.
    const int64_t last_units = is_uneven(p) ? ceil_div<int64_t>(multiprocessors(), tiles) : 0;

    // Pairs come out even only under a causal mask.
    const int64_t row_bytes = int64_t{p.qk_dim} * 6 + int64_t{p.v_dim} * 2;
    const bool in_pairs = !config_.ordered && is_causal(p) &&
                          int64_t{p.queries} * p.group() > kPairingBytes / row_bytes;
    const int64_t paired_units = in_pairs ? greater<int64_t>(units - last_units, 0) : 0;
    paired_tickets_ = paired_units * pairs;
    tickets_ = paired_tickets_ + (units - paired_units) * tiles;
    sections_ = make_sections(units - paired_units, config_.ordered ? units_to_interleave() : 1,
                              tiles, last_units);
  }

  // In order, a key tile can follow the one before it only at a distance of about two steps. So
  // that it does not spend them waiting, this many units' tickets are drawn in between.
  int64_t units_to_interleave() const {
    const Problem& p = problem();
    const int64_t length = p.is_packed() ? p.queries / p.sequences : p.queries;
    const Band band = p.band.resolve(p.queries, p.keys);
    const int64_t queries =
        lesser<int64_t>(is_uneven(p) ? length / 2 : length, band.high - band.low);
    const int64_t steps = greater<int64_t>(queries * p.group() / config_.query_tile, 1);
    return ceil_div(int64_t{2} * multiprocessors(), steps);
  }

  void load_kernels(const gpu::DeviceScope& scope) const override {
    prepare_ = gpu::load_kernel(scope, program_, "fulmen_backward_prepare", kHelperThreads, 0);
    main_ = gpu::load_kernel(scope, program_, "fulmen_backward", config_.threads(), kSharedBytes);
    finish_ = gpu::load_kernel(scope, program_, "fulmen_backward_finish", kHelperThreads, 0);
  }

  void attend(const fulmen_arguments& a, uint32_t* counter) const override {
    char* workspace = static_cast<char*>(a.workspace);
    BackwardParameters parameters = parameters_of(a, config_.query_tile, config_.key_tile());
    if (!config_.features.wide) {
      parameters.dk = map_of(dk(), a.dk, workspace, kWarpRows);
      parameters.dv = map_of(dv(), a.dv, workspace, kWarpRows);
    }
    if (config_.staged_bias) parameters.bias = map_of_bias(problem(), a.bias, config_.query_tile);
    parameters.records = workspace + records_offset_;
    parameters.dq_sums = workspace + dq_sums_offset_;
    parameters.record_count = records_;
    parameters.query_slots = static_cast<int32_t>(query_slots_);
    parameters.paired_tickets = paired_tickets_;
    parameters.sections = sections_;
    parameters.tickets = {counter, tickets_};
    gpu::launch(prepare_, records_, a.stream, &parameters);
    gpu::launch(main_, blocks_for(tickets_), a.stream, &parameters, gpu::Start::kEarly);
    if (!config_.ordered) gpu::launch(finish_, records_, a.stream, &parameters, gpu::Start::kEarly);
  }

  BackwardConfig config_;
  gpu::Program program_;
  int64_t query_slots_ = 0;
  uint32_t records_ = 0;
  size_t records_offset_ = 0;
  size_t dq_sums_offset_ = 0;
  uint32_t paired_tickets_ = 0;
  uint32_t tickets_ = 0;
  Sections sections_{};
  mutable gpu::Kernel prepare_;
  mutable gpu::Kernel main_;
  mutable gpu::Kernel finish_;
};

}  // namespace

std::unique_ptr<Plan> make_backward(const Problem& problem) {
  return std::make_unique<Backward>(problem);
}

}  // namespace fulmen::hopper
