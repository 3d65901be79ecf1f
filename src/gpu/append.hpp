// The launch that goes ahead of attention over a cache: it appends the new tokens, writes the
// rotated q to the workspace, and reports bad lengths, pages and positions.
#pragma once

#include "common/append_parameters.h"
#include "gpu/operand.hpp"

namespace fulmen::gpu {

class Appender {
 public:
  // `q` is repacked if it is rotated. With `reports`, a status word alone is reason to launch.
  Appender(const Problem& problem, const DeviceProperties& device, const Operand& q, bool reports);

  void load(const DeviceScope& scope) const;
  void run(const fulmen_arguments& arguments) const;

 private:
  bool is_needed(bool has_status) const;
  void add(AppendParameters& parameters, Move move, const fulmen_layout& from) const;
  void add_new_tokens(AppendParameters& parameters, const fulmen_arguments& a) const;
  void add_queries(AppendParameters& parameters, const fulmen_arguments& a) const;

  const Problem& problem_;
  const DeviceProperties& device_;
  const Operand& q_;
  bool reports_;
  mutable Kernel kernel_;
};

}  // namespace fulmen::gpu
