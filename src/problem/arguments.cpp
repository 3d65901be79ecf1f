// Checks the arguments of one run against the problem.
#include <array>
#include <cstdint>

#include "problem/error.hpp"
#include "problem/layout.hpp"
#include "problem/problem.hpp"

namespace fulmen {
namespace {

constexpr fulmen_status kInvalid = FULMEN_INVALID_ARGUMENT;

uintptr_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

bool is_aligned(const void* pointer, uintptr_t bytes) {
  return (address_of(pointer) & (bytes - 1)) == 0;
}

void check_device_fields(const Problem& problem, const fulmen_arguments& a) {
  if (problem.device == FULMEN_CPU) {
    if (a.stream != nullptr) fail(kInvalid, "stream is set, but the problem is on the CPU.");
    if (a.status != nullptr) fail(kInvalid, "status is set, but the problem is on the CPU.");
  } else if (a.parallel_for != nullptr) {
    fail(kInvalid, "parallel_for is set, but the problem is on a CUDA device.");
  }
  if (a.parallel_context != nullptr && a.parallel_for == nullptr) {
    fail(kInvalid, "parallel_context is set, but parallel_for is null.");
  }
  if (!is_aligned(a.status, sizeof(*a.status))) {
    fail(kInvalid, "status is at ", a.status, ", but must be aligned to 4 bytes.");
  }
}

// Returns the pointer if the run may follow it, or else null.
const void* check_pointer(const Problem& problem, const TensorField& field, const void* pointer) {
  const fulmen_layout& layout = problem.*field.layout;
  if (!is_present(layout)) {
    if (pointer != nullptr) {
      fail(kInvalid, field.name, " has a pointer, but its layout is absent from the problem.");
    }
    return nullptr;
  }
  if (is_empty(layout)) return nullptr;
  if (pointer == nullptr) {
    fail(kInvalid, field.name, " is null, but has shape ", List{shape_of(layout)}, ".");
  }
  if (!is_aligned(pointer, element_bytes(layout.dtype))) {
    fail(kInvalid, field.name, " is at ", pointer, ", but must be aligned to its ",
         element_bytes(layout.dtype), "-byte elements.");
  }
  const bool has_head_dim = layout.rank == 4 && layout.dtype != FULMEN_INT32;
  if (problem.device == FULMEN_CUDA && has_head_dim && layout.unaligned == 0 &&
      !is_aligned(pointer, 16)) {
    fail(kInvalid, field.name, " is at ", pointer, ", off a 16-byte boundary. Set ", field.name,
         ".unaligned in the problem to allow that.");
  }
  return pointer;
}

// Views of one buffer may interleave without touching, as dq, dk and dv often do, so only first
// elements are compared.
void check_overlap(const Problem& problem, const std::array<const void*, kTensorFields>& pointers,
                   const fulmen_arguments& a) {
  const auto& fields = tensor_fields();
  for (size_t i = 0; i < kTensorFields; ++i) {
    if (pointers[i] == nullptr) continue;
    if (address_of(pointers[i]) - address_of(a.workspace) < a.workspace_bytes) {
      fail(kInvalid, fields[i].name, " is at ", pointers[i],
           ", inside the workspace, which no tensor may overlap.");
    }
    if (fields[i].access(problem.pass) != Access::kWrite) continue;
    for (size_t j = 0; j < kTensorFields; ++j) {
      if (j != i && pointers[j] == pointers[i]) {
        fail(kInvalid, fields[i].name, " and ", fields[j].name, " are both at ", pointers[i],
             ", but an output must not overlap another tensor.");
      }
    }
  }
}

void check_sequences(const char* tensor, const Packing& packing) {
  int32_t begin = 0;
  for (int32_t n = 0; n <= packing.sequences; ++n) {
    const int32_t end = packing.offsets[n * packing.offsets_stride];
    if (end < 0 || end > packing.tokens) {
      fail(kInvalid, tensor, "_offsets[", n, "] is ", end, ", but must be from 0 to ", tensor,
           "'s ", packing.tokens, " tokens.");
    }
    if (end < begin) {
      fail(kInvalid, tensor, "_offsets[", n, "] is ", end, ", but must not be less than the ",
           begin, " before it.");
    }
    if (n > 0 && packing.lengths != nullptr) {
      const int32_t length = packing.lengths[(n - 1) * packing.lengths_stride];
      if (length < 0 || length > end - begin) {
        fail(kInvalid, tensor, "_lengths[", n - 1, "] is ", length, ", but must be from 0 to the ",
             end - begin, " tokens between offsets ", begin, " and ", end, ".");
      }
    }
    begin = end;
  }
}

}  // namespace

void Problem::check(const fulmen_arguments& arguments) const {
  check_device_fields(*this, arguments);
  const auto& fields = tensor_fields();
  std::array<const void*, kTensorFields> pointers{};
  for (size_t i = 0; i < kTensorFields; ++i) {
    pointers[i] = check_pointer(*this, fields[i], fields[i].pointer(arguments));
  }
  check_overlap(*this, pointers, arguments);
  if (device == FULMEN_CPU && is_packed()) {
    check_sequences("q", query_packing(arguments));
    check_sequences("k", key_packing(arguments));
  }
}

}  // namespace fulmen
