#include "gpu/hopper/wide.hpp"

#include "gpu/hopper/backward_pass.hpp"
#include "hopper/wide_parameters.h"
#include "problem/error.hpp"

namespace fulmen::hopper {
namespace {

// As in a line, the first kernel has no sums to clear.
gpu::Program wide_program(Element element, bool packed, bool ranges, const Features& features) {
  return {concat("backward", element == Element::kFloat16 ? "-fp16" : "-bf16", "-d", kWideDim, "-",
                 kWideDim, packed ? "-packed" : "", ranges ? "-ranges" : "", gpu::name_of(features),
                 "-", kWideTile, "x", kWideTile),
          concat(gpu::preamble_of(features.lengths), "#include \"hopper/wide_parameters.h\"\n",
                 "constexpr fulmen::hopper::BackwardConfig kConfig{.element = fulmen::Element{",
                 static_cast<int>(element), "}, .qk_dim = ", kWideDim, ", .v_dim = ", kWideDim,
                 ", .packed = ", packed, ", .ranges = ", ranges,
                 ", .order = fulmen::hopper::Order::kByKey, .features = ", gpu::source_of(features),
                 ", .roles = fulmen::hopper::Roles::kSplit, .query_tile = ", kWideTile,
                 "};\n#include \"hopper/wide.cuh\"\n"),
          "sm_90a"};
}

class WideBackward final : public BackwardPass {
 public:
  explicit WideBackward(const Problem& description)
      : BackwardPass(description),
        program_(wide_program(gpu::element_of(problem()), problem().is_packed(),
                              problem().has_ranges(), gpu::features_of(problem()))) {
    if (!has_work()) return;
    const Problem& p = problem();
    const int64_t query_slots = slots(p.queries, kWideTile);
    const int64_t key_slots = slots(p.keys, kWideTile);
    records_ = countable({p.batch, p.heads, query_slots}, "tiles of queries");
    key_tiles_ = countable({p.batch, p.kv_heads, key_slots}, "tiles of keys");
    tickets_ = countable({int64_t{2} * key_tiles_ + records_}, "tiles of gradients");
    records_offset_ = reserve({records_, record_bytes(kWideTile, p.has_ranges())});
    query_sections_ = sections_of(records_, query_slots);
    key_sections_ = sections_of(key_tiles_, key_slots);
  }

  PlanSummary summary() const override {
    return {"hopper", program_.name, repacked(), kWideTile, kWideTile};
  }

 private:
  // Head by head, but the last ones go longest first, so that all blocks end together.
  Sections sections_of(int64_t tiles, int64_t ranks) const {
    const int64_t last = is_uneven(problem()) ? ceil_div<int64_t>(multiprocessors(), ranks) : 0;
    return make_sections(tiles / ranks, 1, ranks, last);
  }

  void load_kernels(const gpu::DeviceScope& scope) const override {
    prepare_ = gpu::load_kernel(scope, program_, "fulmen_backward_prepare", kHelperThreads, 0);
    main_ = gpu::load_kernel(scope, program_, "fulmen_backward_wide", kWideThreads, kSharedBytes);
  }

  void attend(const fulmen_arguments& a, uint32_t* counter) const override {
    WideParameters parameters{parameters_of(a, kWideTile, kWideTile), query_sections_, key_tiles_};
    BackwardParameters& common = parameters.common;
    common.records = static_cast<char*>(a.workspace) + records_offset_;
    common.dq_sums = a.workspace;
    common.query_slots = static_cast<int32_t>(query_sections_.ranks);
    common.sections = key_sections_;
    common.tickets = {counter, tickets_};
    gpu::launch(prepare_, records_, a.stream, &parameters.common);
    gpu::launch(main_, blocks_for(tickets_), a.stream, &parameters, gpu::Start::kEarly);
  }

  gpu::Program program_;
  uint32_t records_ = 0;
  uint32_t key_tiles_ = 0;
  uint32_t tickets_ = 0;
  size_t records_offset_ = 0;
  Sections query_sections_{};
  Sections key_sections_{};
  mutable gpu::Kernel prepare_;
  mutable gpu::Kernel main_;
};

}  // namespace

std::unique_ptr<Plan> make_wide_backward(const Problem& problem) {
  return std::make_unique<WideBackward>(problem);
}

std::vector<gpu::Program> sample_wide_programs() {
  return {wide_program(Element::kBfloat16, false, false, {}),
          wide_program(Element::kFloat16, true, true, {.dropout = DropoutSource::kDrawn}),
          wide_program(Element::kBfloat16, true, false,
                       {.mapped = true,
                        .softcap = true,
                        .alibi = Alibi::kLinear,
                        .dropout = DropoutSource::kGiven,
                        .wide = true})};
}

}  // namespace fulmen::hopper
