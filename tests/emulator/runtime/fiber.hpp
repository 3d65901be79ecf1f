// A stack and the registers to go on from. swapcontext() makes a system call for each switch, and a
// kernel switches 32 times for each shuffle.
#pragma once

#include <cstddef>
#include <cstdint>

extern "C" void emulator_switch(void** from, void* to);

namespace emulator {

class Fiber {
 public:
  static constexpr size_t kStackBytes = size_t{256} << 10;

  // Without start(), it stands for the caller's own stack.
  Fiber() = default;
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  // `body` must not return.
  void start(void (*body)());

  void switch_to(Fiber& next) { emulator_switch(&top_, next.top_); }

  bool stack_holds(uintptr_t address) const {
    return address - reinterpret_cast<uintptr_t>(stack_) < kStackBytes;
  }

 private:
  void* top_ = nullptr;
  char* stack_ = nullptr;
};

}  // namespace emulator
