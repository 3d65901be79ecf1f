// The thread's number, hidden from the compiler.
#pragma once

#include "ptx/wgmma.cuh"  // For pin() alone.

namespace fulmen {

// The compiler would compute what follows from the thread's number once, and keep it in registers
// across the main loop. There are none to spare, and computing it again takes a few instructions.
FULMEN_INLINE uint32_t opaque_thread() {
  uint32_t thread = threadIdx.x;
  ptx::pin(thread);
  return thread;
}
FULMEN_INLINE int opaque_lane() { return static_cast<int>(opaque_thread() % 32); }

}  // namespace fulmen
