// Takes the page faults of fresh outputs ahead of a pass.
//
// A framework's large outputs are often new from the system. Threads that work on different heads
// write to the same pages at the same time, so each would take the same fault and wait for the
// rest.
#pragma once

#include <initializer_list>

#include "cpu/threads.hpp"

namespace fulmen::cpu {

struct Output {
  const fulmen_layout& layout;
  void* data;
};

// Threads write to each page of those outputs that are large and have no gaps, in runs of their
// own. The pass must then write every element.
void touch_pages(Crew crew, const fulmen_arguments& arguments,
                 std::initializer_list<Output> outputs);

}  // namespace fulmen::cpu
