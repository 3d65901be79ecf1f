// Memory and the fp64 formula, for the tests of other libraries' C interfaces. They run on the
// first GPU, real or emulated, or on the CPU if there is no driver.
#pragma once

#include <gmock/gmock.h>

#include <cstring>
#include <functional>
#include <limits>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "conformance/gpu.hpp"
#include "gpu/device.hpp"

namespace fulmen::test {

using conformance::Values;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

bool has_gpu();

// Multiples of 1 / 8 from -15 / 8 to 15 / 8, which are exact in e4m3 and all wider types.
Values noise(int64_t count, uint32_t seed);

// Exactly as large as asked.
class Buffer {
 public:
  Buffer(fulmen_dtype dtype, std::vector<uint8_t> bytes);

  void* data() { return mirror_ ? mirror_->data() : static_cast<void*>(bytes_.data()); }
  int32_t* integers() { return static_cast<int32_t*>(data()); }
  Values values();

 private:
  fulmen_dtype dtype_;
  std::vector<uint8_t> bytes_;
  std::unique_ptr<conformance::Mirror> mirror_;
};

class Fixture : public testing::Test {
 protected:
  Fixture();

  Buffer& input(fulmen_dtype dtype, const Values& values);
  Buffer& output(fulmen_dtype dtype, int64_t count);  // Full of NaN.

 private:
  std::optional<gpu::DeviceScope> scope_;
  std::list<Buffer> buffers_;
};

struct Sequence {
  int q_start;
  int queries;
  int k_start;
  int keys;
};

struct Place {
  int n;  // The sequence.
  int head;
  int i;
  int j;
};

struct Exact {
  Values out, dq, dk, dv, dsinks;
  Values max, sum;  // [tokens, heads]
  Values p, ds;     // For each sequence, [heads, queries, keys].

  double lse(size_t row, double if_empty) const;
};

// Tensors are [tokens, heads, dim], and a batch lies along the tokens.
struct Formula {
  Formula(std::vector<Sequence> sequences, int q_tokens, int k_tokens, int heads = 4,
          int kv_heads = 2, int dim = 64, int v_dim = 64);
  static Formula dense(int batch, int queries, int keys, int heads = 4, int kv_heads = 2,
                       int dim = 64, int v_dim = 64);

  Exact solve() const;
  int longest(int Sequence::*side) const;
  // The position of a score in Exact::p.
  size_t index_of(const Place& at) const;

  std::vector<Sequence> sequences;
  int q_tokens, k_tokens, heads, kv_heads, dim, v_dim;
  Values q, k, v, dout, sinks;
  double scale = 0.125;
  // From the scaled product to the score, or to -inf. Gradients take its slope to be 1.
  std::function<double(const Place&, double)> score = [](const Place&, double x) { return x; };
  std::function<double(const Place&)> dropout = [](const Place&) { return 1.0; };
};

// Infinities must match. A wrong translation is off by about the size of the results.
void expect_close(const char* name, const Values& found, const Values& exact,
                  double tolerance = 1.0 / 64);

// The columns from `first` on, of rows of `width`.
Values columns(const Values& rows, int width, int first, int count);

}  // namespace fulmen::test
