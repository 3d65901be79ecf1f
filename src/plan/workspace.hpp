// Divides the caller's workspace among a plan's buffers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "common/base.h"
#include "problem/error.hpp"

namespace fulmen {

class WorkspaceLayout {
 public:
  static constexpr size_t kAlignment = 256;

  // Reserves the product of `factors` in bytes, and returns where the buffer starts.
  size_t reserve(std::initializer_list<int64_t> factors) {
    size_t bytes = 1;
    bool overflow = false;
    for (const int64_t factor : factors) overflow |= __builtin_mul_overflow(bytes, factor, &bytes);
    if (overflow || bytes > kLimit - bytes_) {
      fail(FULMEN_UNSUPPORTED, "the problem needs more than 2^56 bytes of workspace");
    }
    const size_t offset = bytes_;
    bytes_ += round_up(bytes, kAlignment);
    return offset;
  }

  size_t bytes() const { return bytes_; }

 private:
  static constexpr size_t kLimit = size_t{1} << 56;
  size_t bytes_ = 0;
};

}  // namespace fulmen
