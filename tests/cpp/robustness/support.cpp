#include "robustness/support.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace fulmen::test {
namespace {

constexpr size_t kFirstPointer = offsetof(fulmen_arguments, q);
static_assert(offsetof(fulmen_arguments, workspace) ==
                  kFirstPointer + kTensors.size() * sizeof(void*),
              "A new tensor needs its place in kTensors.");

int64_t element_bytes(const fulmen_layout& layout) {
  return layout.dtype == FULMEN_FLOAT16 || layout.dtype == FULMEN_BFLOAT16 ? 2 : 4;
}

// The elements that lie before the first, and those from the lowest to the highest.
struct Extent {
  int64_t before = 0;
  int64_t all = 0;
};

Extent extent_of(const fulmen_layout& layout) {
  if (layout.dtype == FULMEN_ABSENT || std::count(layout.shape, layout.shape + layout.rank, 0) > 0)
    return {};
  Extent extent{0, 1};
  for (int axis = 0; axis < layout.rank; ++axis) {
    const int64_t reach = (layout.shape[axis] - 1) * layout.strides[axis];
    extent.before += std::max<int64_t>(-reach, 0);
    extent.all += std::abs(reach);
  }
  return extent;
}

int32_t& entry(const int32_t* list, const fulmen_layout& layout, int64_t n) {
  return const_cast<int32_t*>(list)[n * layout.strides[0]];
}

// Sequences of about equal size. With a stride of 0, the last entry written is all of them.
void pack(int64_t tokens, const fulmen_layout& offsets_layout, const int32_t* offsets,
          const fulmen_layout& lengths_layout, const int32_t* lengths) {
  const int64_t sequences = offsets_layout.shape[0] - 1;
  const auto offset = [&](int64_t n) -> int32_t& { return entry(offsets, offsets_layout, n); };
  for (int64_t n = 0; n <= sequences; ++n) {
    offset(n) = static_cast<int32_t>(tokens * n / std::max<int64_t>(sequences, 1));
  }
  for (int64_t n = 0; lengths != nullptr && n < sequences; ++n) {
    entry(lengths, lengths_layout, n) = offset(1) - offset(0);
  }
}

}  // namespace

char* pointer_of(const fulmen_arguments& arguments, size_t tensor) {
  char* pointer = nullptr;
  std::memcpy(&pointer,
              reinterpret_cast<const char*>(&arguments) + kFirstPointer + tensor * sizeof pointer,
              sizeof pointer);
  return pointer;
}

void set_pointer(fulmen_arguments& arguments, size_t tensor, const void* pointer) {
  std::memcpy(reinterpret_cast<char*>(&arguments) + kFirstPointer + tensor * sizeof pointer,
              &pointer, sizeof pointer);
}

Shape small_shape(Dice& dice) {
  const int64_t kv_heads = dice.between(2, 3);
  return {.batch = dice.between(1, 2),
          .queries = dice.pick({2, 5, 17}),
          .keys = dice.pick({2, 7, 70}),
          .heads = kv_heads * dice.between(1, 2),
          .kv_heads = kv_heads,
          .dim = dice.pick({3, 8, 16}),
          .v_dim = dice.pick({3, 8, 16}),
          .dtype = dice.pick({FULMEN_FLOAT16, FULMEN_BFLOAT16, FULMEN_FLOAT32})};
}

Problem valid_problem(Dice& dice, const Shape& shape, fulmen_device device) {
  Problem p = dice.one_in(2) ? forward_problem(shape) : backward_problem(shape);
  p.device = device;
  if (dice.one_in(2)) p.row_max = p.row_sum = p.lse;
  if (p.pass == FULMEN_BACKWARD && dice.one_in(2)) p.dlse = p.lse;
  if (shape.batch == 1 && dice.one_in(2)) {
    const int sequences = dice.between(2, 4);
    p.q_offsets = p.k_offsets = compact(FULMEN_INT32, {sequences + 1});
    if (dice.one_in(2)) p.q_lengths = p.k_lengths = compact(FULMEN_INT32, {sequences});
  }
  if (dice.one_in(3)) p.key_ranges = compact(FULMEN_INT32, {1, 1, shape.queries, 2});
  if (dice.one_in(2)) p.right = {dice.between(1, 2), dice.between(-1, 3)};
  if (dice.one_in(3)) p.left = {dice.between(1, 2), dice.between(-1, 9)};
  return p;
}

bool Call::is_affordable(const fulmen_problem& p, const Plan& plan) {
  if (p.device == FULMEN_CUDA) return true;
  constexpr int64_t kLimit = 1 << 20;
  auto work = static_cast<double>(p.q.shape[3] + p.v.shape[3]);
  for (const int64_t extent :
       {p.q.shape[0], p.q.shape[1], p.q.shape[2], p.k.shape[1], p.k.shape[2]}) {
    work *= std::max(static_cast<double>(extent), 1.0);
  }
  const int64_t sequences = p.q_offsets.dtype == FULMEN_ABSENT ? 0 : p.q_offsets.shape[0];
  return work <= 4 * kLimit && sequences <= kLimit && plan.workspace_bytes() <= 16 * kLimit &&
         std::ranges::all_of(kTensors,
                             [&](auto tensor) { return extent_of(p.*tensor).all <= kLimit; });
}

Call::Call(const fulmen_problem& p, const Plan& plan) {
  arguments.workspace_bytes = plan.workspace_bytes();
  if (p.device == FULMEN_CUDA) {
    for (size_t i = 0; i < kTensors.size(); ++i) {
      if (extent_of(p.*kTensors[i]).all == 0) continue;
      set_pointer(arguments, i, reinterpret_cast<void*>((i + 1) << 47));
    }
    arguments.workspace = reinterpret_cast<void*>(uintptr_t{1} << 56);
    return;
  }
  for (size_t i = 0; i < kTensors.size(); ++i) {
    const fulmen_layout& layout = p.*kTensors[i];
    const Extent extent = extent_of(layout);
    if (extent.all == 0) continue;
    // Of every float type a small value, and as int32 a large one.
    memory[i].assign(extent.all * element_bytes(layout), 0x3c);
    set_pointer(arguments, i, memory[i].data() + extent.before * element_bytes(layout));
  }
  workspace_.assign(arguments.workspace_bytes, static_cast<char>(0xff));
  arguments.workspace = workspace_.data();
  if (arguments.key_ranges != nullptr) *const_cast<int32_t*>(arguments.key_ranges) = 0;
  if (arguments.q_offsets != nullptr) {
    pack(p.q.shape[1], p.q_offsets, arguments.q_offsets, p.q_lengths, arguments.q_lengths);
    pack(p.k.shape[1], p.k_offsets, arguments.k_offsets, p.k_lengths, arguments.k_lengths);
  }
}

INSTANTIATE_TEST_SUITE_P(Robustness, EachDevice, testing::Values(FULMEN_CPU, FULMEN_CUDA),
                         [](const auto& test) { return test.param == FULMEN_CPU ? "Cpu" : "Gpu"; });

}  // namespace fulmen::test
