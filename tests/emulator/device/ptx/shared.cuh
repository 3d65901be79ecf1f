// The emulator's ptx/shared.cuh.
#pragma once

#include "common/base.h"
#include "machine.h"

namespace fulmen::ptx {

template <class T>
T& dynamic_shared() {
  return *static_cast<T*>(emulator::dynamic_shared(sizeof(T)));
}

using emulator::publish_to_async_proxy;
using emulator::shared_address;
using emulator::store_matrices;

}  // namespace fulmen::ptx
