// What the forward passes of the Hopper and the portable kernels have in common: they read caches,
// and leave the short sequences of a ragged batch to the decode kernel.
#pragma once

#include <optional>

#include "gpu/decode/decoder.hpp"
#include "gpu/pass.hpp"

namespace fulmen::gpu {

class ForwardPass : public Pass {
 protected:
  explicit ForwardPass(const Problem& description, Abilities abilities = {});

  // As load_kernels() and attend(), for the sequences that are left.
  virtual void load_forward(const DeviceScope& scope) const = 0;
  virtual void forward(const fulmen_arguments& arguments, uint32_t* counter) const = 0;

  // The slots of their tiles of queries, for one head of one batch entry. At least 1.
  int64_t query_slots(int tile) const;
  CacheParameters cache_parameters(const fulmen_arguments& arguments) const;
  // For the summary: the program's name, and whether the decode kernel runs too.
  std::string kernel_name(const Program& program) const;

 private:
  void load_kernels(const DeviceScope& scope) const final;
  void attend(const fulmen_arguments& arguments, uint32_t* counter) const final;

  int32_t short_queries_ = 0;
  std::optional<decode::Decoder> decoder_;
  size_t decoder_offset_ = 0;
};

}  // namespace fulmen::gpu
