// A stand-in for libcuda.so.1. It records what it is asked to do, refuses what the driver's manual
// forbids, and leaves the rest to an implementation of device.hpp.
#pragma once

#include <cstdint>
#include <vector>

#include "gpu/cuda_api.hpp"

namespace stand_in {

using fulmen::gpu::cu::Handle;

constexpr int kNoContext = -1;
constexpr int kSharedBytes = 232448;

struct UserObject {
  void* data;
  void (*destroy)(void*);
};

// A graph handle points to one of these.
struct Graph {
  Graph() = default;
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() {
    for (const UserObject& object : objects) object.destroy(object.data);
  }

  uint64_t capture_id = 0;
  bool invalidated = false;
  std::vector<UserObject> objects;
};

// A stream handle points to one of these.
struct Stream {
  uint64_t id = 0;
  int device = 0;
  Graph* capturing = nullptr;
};

struct Launch {
  int device;
  Handle stream;
  Handle function;
  unsigned blocks;
  unsigned threads;
  unsigned shared_bytes;
  bool early;
  unsigned cluster_blocks;
  uint32_t first_word;  // Of the parameters.
};

// A test may read and change this while no other thread is in the driver.
struct State {
  int version = 13000;
  int init_result = 0;
  bool out_of_memory = false;
  Graph* global_capture = nullptr;

  bool initialised = false;
  int modules_loaded = 0;
  int allocations = 0;
  int synchronisations = 0;
  std::vector<Launch> launches;
};

}  // namespace stand_in

#pragma GCC visibility push(default)
extern "C" {
stand_in::State* stand_in_state();
int stand_in_current_device();

#define FULMEN_DECLARE(symbol, ...) Result symbol(__VA_ARGS__);
namespace fulmen::gpu::cu {
FULMEN_DRIVER_FUNCTIONS(FULMEN_DECLARE)
FULMEN_OPTIONAL_DRIVER_FUNCTIONS(FULMEN_DECLARE)
}  // namespace fulmen::gpu::cu
#undef FULMEN_DECLARE
}
#pragma GCC visibility pop
