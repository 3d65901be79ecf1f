// What the forward passes of the Hopper and the portable kernels have in common: they read caches,
// and leave the short sequences of a packed batch to the decode kernel.
#pragma once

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

 private:
  void load_kernels(const DeviceScope& scope) const final;
  void attend(const fulmen_arguments& arguments, uint32_t* counter) const final;

  int32_t short_queries_ = 0;
};

}  // namespace fulmen::gpu
