// What all GPU plans have in common: everything around the attention kernels.
#pragma once

#include <atomic>
#include <initializer_list>
#include <mutex>
#include <optional>
#include <string>

#include "common/features.h"
#include "common/schedule.h"
#include "gpu/device.hpp"
#include "gpu/features.hpp"
#include "gpu/helper_programs.hpp"
#include "gpu/masks.hpp"
#include "gpu/operand.hpp"
#include "gpu/optional_results.hpp"
#include "plan/plan.hpp"

namespace fulmen::gpu {

// Whether the tiles of a head can differ in how much work they are.
bool is_uneven(const Problem& problem);

class Pass : public Plan {
 public:
  size_t workspace_bytes() const final { return workspace_.bytes(); }
  void prepare() const final;
  void run(const fulmen_arguments& arguments) const final;
  size_t tile_map_bytes() const final { return map_ ? map_->bytes() : 0; }
  void build_tile_map(const fulmen_arguments& arguments) const final;

 protected:
  // With `eight_bit`, the family reads q, k and v as the caller gives them.
  explicit Pass(const Problem& description, bool eight_bit = false);

  // Called once, and only if there is work.
  virtual void load_kernels(const DeviceScope& scope) const = 0;
  // Called only if there is work, between the copies of the operands that are repacked.
  virtual void attend(const fulmen_arguments& arguments, uint32_t* counter) const = 0;

  bool has_work() const { return has_scores(problem()); }
  const DeviceProperties& device() const { return device_; }
  int32_t multiprocessors() const { return device_.multiprocessors; }

  const Operand& q() const { return q_; }
  const Operand& k() const { return k_; }
  const Operand& v() const { return v_; }
  const Operand& out() const { return out_; }
  const Operand& dout() const { return dout_; }
  const Operand& dq() const { return dq_; }
  const Operand& dk() const { return dk_; }
  const Operand& dv() const { return dv_; }

  size_t reserve(std::initializer_list<int64_t> factors) { return workspace_.reserve(factors); }
  const std::string& repacked() const { return repacked_; }

  Geometry geometry(const fulmen_arguments& arguments) const;
  FeatureParameters feature_parameters(const fulmen_arguments& arguments) const;
  Statistics statistics(const fulmen_arguments& arguments) const;
  static RowValues row_values(const fulmen_layout& layout, const float* data);

  // The tile slots of one head of one batch entry.
  int64_t slots(int32_t tokens, int tile) const;
  static uint32_t countable(std::initializer_list<int64_t> factors, const char* things) {
    return gpu::countable(factors, things);
  }
  // The last section has at least `last_units`.
  static Sections make_sections(int64_t units, int64_t units_per_section, int64_t ranks,
                                int64_t last_units = 0);
  uint32_t blocks_for(uint32_t tickets) const;

 private:
  Operand make_operand(const Operand::Parts& parts, bool is_result = false);
  void repack_and_attend(const fulmen_arguments& a, uint32_t* counter) const;
  void copy_in_outputs(const fulmen_arguments& a) const;
  void add_optional_results(const OptionalResults& results, const fulmen_arguments& a) const;
  void name_outputs(const fulmen_arguments& a, TokenOutputs& of_queries,
                    TokenOutputs& of_keys) const;
  void load_once(const DeviceScope& scope) const;
  void clear_uncovered(const fulmen_arguments& arguments) const;
  bool leaves_tokens_uncovered() const { return problem().is_packed() || !has_work(); }
  bool builds_map() const { return map_ && problem().has_tile_map == 0; }
  void* map_memory(const fulmen_arguments& arguments) const;

  const DeviceProperties& device_;
  WorkspaceLayout workspace_;
  std::string repacked_;
  Operand q_;
  Operand k_;
  Operand v_;
  Operand out_;
  Operand dout_;
  Operand dq_;
  Operand dk_;
  Operand dv_;
  PackedTensor dropout_mask_{problem().dropout_mask, false, workspace_};
  std::optional<MaskMap> map_;
  size_t map_offset_ = 0;
  std::optional<OptionalResults> optional_results_;

  mutable std::mutex loading_;
  mutable std::atomic<bool> loaded_ = false;
  mutable MaskKernels mask_kernels_;
  mutable CopyKernels copy_kernels_;
  mutable Kernel clear_kernel_;
};

}  // namespace fulmen::gpu
