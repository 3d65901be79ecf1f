// Contexts, kernels and counters, against the stand-in driver.
#include <gmock/gmock.h>

#include <atomic>
#include <deque>
#include <set>
#include <span>
#include <thread>

#include "gpu/device.hpp"
#include "gpu/support.hpp"
#include "stand_in/driver.hpp"

namespace fulmen::test {
namespace {

using gpu::DeviceScope;
using gpu::stream_counters;
using stand_in::Graph;
using stand_in::Stream;
using testing::Each;
using testing::SizeIs;

// More than the pool allocates at once.
constexpr size_t kManySlots = 5000;

uint64_t new_id() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

void* default_stream(uintptr_t handle) { return reinterpret_cast<void*>(handle); }

class Runtime : public testing::Test {
 protected:
  Runtime() { driver_.launches.clear(); }
  ~Runtime() override {
    driver_.global_capture = nullptr;
    driver_.out_of_memory = false;
  }

  void begin_capture(Stream& stream, Graph& graph) {
    graph.capture_id = new_id();
    stream.capturing = driver_.global_capture = &graph;
  }
  void end_capture(Stream& stream) { stream.capturing = driver_.global_capture = nullptr; }

  ScratchCache scratch_;
  stand_in::State& driver_ = *stand_in_state();
};

TEST_F(Runtime, EachDeviceHasItsOwnProperties) {
  const gpu::DeviceProperties& second = gpu::device_properties(1);
  EXPECT_THAT(second, testing::FieldsAre(1, "Stand-in 1", 9, 0, 114, stand_in::kSharedBytes));
  EXPECT_EQ(gpu::device_properties(0).multiprocessors, 132);
  EXPECT_THAT([] { gpu::device_properties(2); }, Fails(FULMEN_UNAVAILABLE, "device_index is 2"));
}

TEST_F(Runtime, AScopePutsBackWhatWasCurrent) {
  {
    const DeviceScope outer(0);
    for (const int device : {1, 0}) {
      const DeviceScope inner(device);
      EXPECT_EQ(stand_in_current_device(), device);
    }
    EXPECT_EQ(stand_in_current_device(), 0);
  }
  EXPECT_EQ(stand_in_current_device(), stand_in::kNoContext);
}

TEST_F(Runtime, ALaunchCarriesItsShapeAndNeverSynchronises) {
  const DeviceScope scope(1);
  Stream stream{new_id(), 1};
  gpu::Kernel kernel = gpu::load_kernel(scope, small_program(), "first", 384, 200'000);
  const int synchronisations = driver_.synchronisations;
  const uint64_t parameters = 42;

  gpu::launch(kernel, 7, &stream, &parameters);
  gpu::launch(kernel, 0, &stream, &parameters);
  gpu::launch(kernel, 9, nullptr, &parameters, gpu::Start::kEarly);
  kernel.cluster_blocks = 2;
  gpu::launch(kernel, 8, nullptr, &parameters, gpu::Start::kEarly);

  EXPECT_THAT(driver_.launches,
              testing::ElementsAre(
                  testing::FieldsAre(1, &stream, kernel.function, 7, 384, 200'000, false, 1, 42),
                  testing::FieldsAre(1, nullptr, kernel.function, 9, 384, 200'000, true, 1, 42),
                  testing::FieldsAre(1, nullptr, kernel.function, 8, 384, 200'000, true, 2, 42)));
  EXPECT_EQ(driver_.synchronisations, synchronisations);
}

TEST_F(Runtime, AProgramIsLoadedOnceForEachDevice) {
  const gpu::Program program = small_program();
  const int before = driver_.modules_loaded;
  std::vector<void*> functions(8);
  std::vector<std::jthread> threads(functions.size());
  for (size_t i = 0; i < functions.size(); ++i) {
    threads[i] = std::jthread([&, i] {
      const DeviceScope scope(static_cast<int32_t>(i % 2));
      functions[i] = gpu::load_kernel(scope, program, i < 4 ? "first" : "second", 32, 0).function;
    });
  }
  threads.clear();
  EXPECT_EQ(driver_.modules_loaded, before + 2);
  EXPECT_THAT(std::set(functions.begin(), functions.end()), SizeIs(4));
}

TEST_F(Runtime, AKernelThatCannotBeLoadedIsNamed) {
  const DeviceScope scope(0);
  EXPECT_THAT([&] { gpu::load_kernel(scope, small_program(), "third", 32, 0); },
              Fails(FULMEN_DEVICE_ERROR, "load the kernel third of small"));
}

TEST_F(Runtime, ATensorMapThatIsRefusedIsDescribed) {
  const DeviceScope scope(0);
  alignas(16) const uint16_t element = 0;
  gpu::TensorMapShape shape{&element, 2, {64, 100}, {128}, {64, 8}};
  EXPECT_EQ(gpu::encode_tensor_map(shape).opaque[0], reinterpret_cast<uintptr_t>(&element));
  shape.stride_bytes[0] = 130;
  EXPECT_THAT([&] { gpu::encode_tensor_map(shape); },
              Fails(FULMEN_DEVICE_ERROR, "extent 100, stride 130 bytes, box 8"));
}

TEST_F(Runtime, EachStreamHasZeroedCountersOfItsOwn) {
  const DeviceScope scope(0);
  std::set<const uint32_t*> slots;
  Stream stream;  // One handle with many ids, as when streams are destroyed and created.
  for (size_t i = 0; i < kManySlots; ++i) {
    stream.id = new_id();
    const uint32_t* counters = stream_counters(scope, &stream);
    ASSERT_EQ(stream_counters(scope, &stream), counters);
    ASSERT_EQ(std::count(counters, counters + gpu::kCounterWords, 0U), gpu::kCounterWords);
    slots.insert(counters);
  }
  EXPECT_EQ(slots.size(), kManySlots);
  const auto overlap = [](const uint32_t* a, const uint32_t* b) {
    return a + gpu::kCounterWords > b;
  };
  EXPECT_EQ(std::ranges::adjacent_find(slots, overlap), slots.end());
}

TEST_F(Runtime, DefaultStreamsAreToldApartByDeviceAndThread) {
  const auto counters = [](int device, uintptr_t handle) {
    return stream_counters(DeviceScope(device), default_stream(handle));
  };
  const auto on_new_thread = [&](uintptr_t handle) {
    uint32_t* result = nullptr;
    std::thread([&] { result = counters(0, handle); }).join();
    return result;
  };
  using gpu::cu::kLegacyStream, gpu::cu::kPerThreadStream;
  EXPECT_EQ(counters(0, 0), on_new_thread(kLegacyStream));
  EXPECT_EQ(counters(0, kPerThreadStream), counters(0, kPerThreadStream));
  EXPECT_THAT((std::set{counters(0, 0), counters(1, 0), counters(0, kPerThreadStream),
                        on_new_thread(kPerThreadStream), on_new_thread(kPerThreadStream)}),
              SizeIs(5));
}

TEST_F(Runtime, EachStreamOfEachCaptureHasItsOwnCounters) {
  const DeviceScope scope(0);
  Stream stream{new_id()};
  Stream branch{new_id()};
  std::set<uint32_t*> slots{stream_counters(scope, &stream)};
  std::array<Graph, 2> graphs;
  for (Graph& graph : graphs) {
    begin_capture(stream, graph);
    branch.capturing = &graph;
    for (Stream* each : {&stream, &branch, &stream}) slots.insert(stream_counters(scope, each));
    end_capture(stream);
    EXPECT_FALSE(graph.invalidated);
    EXPECT_THAT(graph.objects, SizeIs(2));
  }
  slots.insert(stream_counters(scope, &stream));
  EXPECT_THAT(slots, SizeIs(5));
}

TEST_F(Runtime, KernelsLoadAndThePoolGrowsDuringAGlobalCapture) {
  const DeviceScope scope(0);
  Stream stream{new_id()};
  const int allocations = driver_.allocations;
  std::deque<Graph> graphs(kManySlots);
  for (Graph& graph : graphs) {
    begin_capture(stream, graph);
    gpu::load_kernel(scope, small_program(), "first", 32, 0);
    ASSERT_EQ(*stream_counters(scope, &stream), 0U);
    ASSERT_FALSE(graph.invalidated);
  }
  EXPECT_GT(driver_.allocations, allocations);

  uint64_t address = 0;
  EXPECT_NE(gpu::cu::cuMemAlloc_v2(&address, 4), gpu::cu::kSuccess)
      << "The thread's capture mode was not put back.";
}

TEST_F(Runtime, CountersComeBackWhenTheirGraphDies) {
  const DeviceScope scope(1);
  Stream stream{new_id(), 1};
  gpu::reserve_counters(scope);
  const int allocations = driver_.allocations;
  for (size_t i = 0; i < kManySlots; ++i) {
    Graph graph;
    begin_capture(stream, graph);
    stream_counters(scope, &stream);
    end_capture(stream);
  }
  EXPECT_EQ(driver_.allocations, allocations);
}

TEST_F(Runtime, AnInvalidatedCaptureIsReported) {
  const DeviceScope scope(0);
  Stream stream{new_id()};
  Graph graph;
  begin_capture(stream, graph);
  graph.invalidated = true;
  EXPECT_THAT([&] { stream_counters(scope, &stream); }, Fails(FULMEN_DEVICE_ERROR, "invalidated"));
}

TEST_F(Runtime, ThePoolRecoversFromAFullDevice) {
  const DeviceScope scope(1);
  Stream stream{0, 1};
  driver_.out_of_memory = true;
  const auto exhaust = [&] {
    for (size_t i = 0; i < kManySlots; ++i) {
      stream.id = new_id();
      stream_counters(scope, &stream);
    }
  };
  EXPECT_THAT(exhaust, Fails(FULMEN_OUT_OF_MEMORY, "allocate the kernels' counters"));
  driver_.out_of_memory = false;
  EXPECT_EQ(*stream_counters(scope, &stream), 0U);
}

TEST_F(Runtime, ThreadsThatShareAStreamAgreeOnItsCounters) {
  std::vector<Stream> streams(kManySlots);
  for (Stream& stream : streams) stream.id = new_id();
  std::vector<std::vector<uint32_t*>> seen(4);
  std::vector<std::jthread> threads;
  threads.reserve(seen.size());
  for (std::vector<uint32_t*>& slots : seen) {
    threads.emplace_back([&] {
      const DeviceScope scope(0);
      for (Stream& stream : streams) slots.push_back(stream_counters(scope, &stream));
    });
  }
  threads.clear();
  EXPECT_THAT(seen, Each(seen[0]));
  EXPECT_THAT(std::set(seen[0].begin(), seen[0].end()), SizeIs(kManySlots));
}

}  // namespace
}  // namespace fulmen::test
