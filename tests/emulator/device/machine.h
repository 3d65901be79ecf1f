// What a kernel that was compiled for the host asks of the emulator. It includes next to nothing,
// since every variant of every kernel is compiled with it.
#pragma once

#include <cstdint>

#pragma GCC visibility push(default)
namespace emulator {

// A module exports one of these for each kernel, as emulated_<name>.
struct Entry {
  void (*call)(const void* parameters);
  // Of the module. Its zero-initialised data are the __shared__ variables.
  const char* image_begin;
  char* static_shared_begin;
  char* static_shared_end;
};

struct Dim3 {
  uint32_t x, y, z;
};

struct Position {
  Dim3 thread;
  Dim3 block;
  Dim3 threads;
  Dim3 blocks;
};

extern Position position;  // Of the running thread.

// Waits for the whole warp, and returns every lane's value. `what` names the instruction.
const uint64_t* gather(const char* what, uint64_t value);

// Lets other warps overtake this thread.
void yield();

void* dynamic_shared(uint32_t bytes);
uint32_t shared_address(const void* pointer);
void publish_to_async_proxy();

void initialize_barrier(uint32_t barrier, int arrivals);
void arrive_at_barrier(uint32_t barrier, uint32_t bytes);
bool test_barrier(uint32_t barrier, uint32_t parity);
void wait_on_barrier(uint32_t barrier, uint32_t parity);

constexpr int kWholeBlock = 0;
// Returns whether any thread's `vote` was true, if it waits.
bool meet(int id, int threads, bool waits, bool vote = false);

void set_registers(int count, bool grows);
uint32_t count_and_wrap(uint32_t* counter, uint32_t last);
void wait_for_earlier_kernels();

void load_box(uint32_t to, const void* map, const int32_t* at, int rank, uint32_t barrier);
void store_box(const void* map, const int32_t* at, int rank, uint32_t from);
void load_bytes(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier);
void prefetch_box(const void* map, const int32_t* at, int rank);
void prefetch_bytes(const void* from, uint32_t bytes);
void add_floats(void* to, uint32_t from, uint32_t bytes);
void store_bytes(void* to, uint32_t from, uint32_t bytes);
void commit_stores();
void wait_until_stores_have_read(int pending);
void wait_until_stores_have_landed();
void set_count_after_stores(int32_t& count, int32_t value);
void wait_for_count(const int32_t& count, int32_t value);

void sync_cluster();
void arrive_in_block(uint32_t barrier, uint32_t rank);
void copy_to_block(uint32_t to, uint32_t from, uint32_t bytes, uint32_t barrier, uint32_t rank);
void load_box_twice(uint32_t to, const void* map, const int32_t* at, int rank, uint32_t barrier);

void start_copy(uint32_t to, const void* from, bool exists);
void commit_copies();
void wait_for_copies(int pending);
void arrive_after_copies(uint32_t barrier);

void store_matrices(uint32_t row, const uint32_t* x);
void load_matrices(uint32_t* x, uint32_t row, bool transposed);

enum class Format { kFloat16, kBfloat16, kE4m3 };

void warp_product(Format format, float* d, const uint32_t* a, const uint32_t* b);

struct GroupProduct {
  Format format;
  int columns;
  bool adds;
  bool transposed;  // The sum runs down the stored rows of each operand in shared memory.
  float* d;
  const uint32_t* a_registers;  // If null, A is in shared memory.
  uint64_t a;
  uint64_t b;
};

void fence_products();
void start_product(const GroupProduct& product);
void commit_products();
void wait_for_products(int pending);

uint32_t pack(Format format, float low, float high);
uint32_t to_e4m3(float x);
float from_e4m3(uint8_t code);
float widen(Format format, uint16_t bits);

}  // namespace emulator
#pragma GCC visibility pop
