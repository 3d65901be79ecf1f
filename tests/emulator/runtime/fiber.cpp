#include "runtime/fiber.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <new>
#include <vector>

// Saves the registers that the x86-64 ABI has a callee keep, and changes stacks.
asm(R"(
  .pushsection .text
  .globl emulator_switch
  .hidden emulator_switch
emulator_switch:
  .irp register, rbp, rbx, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  pop %\register
  .endr
  ret
  .popsection
)");

namespace emulator {
namespace {

constexpr int kSavedRegisters = 6;

std::vector<char*> idle_stacks;

// Each stack starts at another offset in its page, or all would compete for the same cache sets.
char* new_stack() {
  constexpr size_t kPage = 4096;
  static size_t count = 0;
  void* memory = mmap(nullptr, Fiber::kStackBytes + 16 * kPage, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED || mprotect(memory, kPage, PROT_NONE) != 0) throw std::bad_alloc();
  return static_cast<char*>(memory) + kPage + ++count * 37 * 64 % (15 * kPage);
}

}  // namespace

Fiber::~Fiber() {
  if (stack_ != nullptr) idle_stacks.push_back(stack_);
}

void Fiber::start(void (*body)()) {
  if (idle_stacks.empty()) idle_stacks.push_back(new_stack());
  stack_ = idle_stacks.back();
  idle_stacks.pop_back();
  // The null return address of `body` ends a backtrace.
  void** frame = reinterpret_cast<void**>(stack_ + kStackBytes) - kSavedRegisters - 2;
  std::fill_n(frame, kSavedRegisters + 2, nullptr);
  frame[kSavedRegisters] = reinterpret_cast<void*>(body);
  top_ = frame;
}

}  // namespace emulator
