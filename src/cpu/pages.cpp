#include "cpu/pages.hpp"

#include <algorithm>
#include <cstddef>

#include "problem/problem.hpp"

namespace fulmen::cpu {
namespace {

constexpr int64_t kPageBytes = 4096;
constexpr int64_t kRunBytes = 64 * kPageBytes;
constexpr int64_t kLargeBytes = 4 * kRunBytes;

// The bytes from an output's first element on, if all of them are its own. Otherwise 0.
int64_t solid_bytes(const fulmen_layout& layout) {
  int64_t elements = 1;
  int64_t last = 0;
  for (int axis = 0; axis < layout.rank; ++axis) {
    if (layout.shape[axis] == 0 || layout.strides[axis] < 0) return 0;
    elements *= layout.shape[axis];
    last += (layout.shape[axis] - 1) * layout.strides[axis];
  }
  return last + 1 == elements ? elements * element_bytes(layout.dtype) : 0;
}

}  // namespace

void touch_pages(Crew crew, const fulmen_arguments& arguments,
                 std::initializer_list<Output> outputs) {
  int64_t most = 0;
  for (const Output& output : outputs) most = std::max(most, solid_bytes(output.layout));
  if (crew.workers <= 1 || most < kLargeBytes) return;

  const auto count = static_cast<int64_t>(outputs.size());
  const auto touch = [&](int32_t /*worker*/, int64_t task) {
    const Output& output = outputs.begin()[task % count];
    const int64_t first = task / count * kRunBytes;
    const int64_t end = std::min(first + kRunBytes, solid_bytes(output.layout));
    for (int64_t at = first; at < end; at += kPageBytes) {
      static_cast<std::byte*>(output.data)[at] = std::byte{0};
    }
  };
  for_each_task(crew, arguments, count * ceil_div(most, kRunBytes), touch);
}

}  // namespace fulmen::cpu
