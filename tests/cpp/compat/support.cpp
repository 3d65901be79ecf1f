#include "support.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <random>

#include "gpu/driver.hpp"

namespace fulmen::test {
namespace {

size_t bytes_of(fulmen_dtype dtype) { return conformance::bits_of_type(dtype) / 8; }

uint32_t bits_of(fulmen_dtype dtype, double x) {
  if (dtype == FULMEN_FLOAT32) return std::bit_cast<uint32_t>(static_cast<float>(x));
  if (dtype == FULMEN_INT32 || dtype == FULMEN_BOOL) return static_cast<int32_t>(x);
  return conformance::encode(dtype, x);
}

double dot(const double* a, const double* b, int count) {
  double sum = 0;
  for (int c = 0; c < count; ++c) sum += a[c] * b[c];
  return sum;
}

void add(double* to, double factor, const double* from, int count) {
  for (int c = 0; c < count; ++c) to[c] += factor * from[c];
}

void solve_row(const Formula& f, Place at, Exact& e) {
  const Sequence& sequence = f.sequences[at.n];
  const size_t row = size_t{1} * (sequence.q_start + at.i) * f.heads + at.head;
  const auto key = [&] {
    return size_t{1} * (sequence.k_start + at.j) * f.kv_heads + at.head / (f.heads / f.kv_heads);
  };
  const double sink = f.sinks.empty() ? -kInfinity : f.sinks[at.head];
  Values s;
  double& m = e.max[row] = sink;
  for (at.j = 0; at.j < sequence.keys; ++at.j) {
    s.push_back(f.score(at, f.scale * dot(&f.q[row * f.dim], &f.k[key() * f.dim], f.dim)));
    m = std::max(m, s.back());
  }
  if (m == -kInfinity) return;
  double& sum = e.sum[row] = std::exp(sink - m);
  for (const double score : s) sum += std::exp(score - m);
  double* out = &e.out[row * f.v_dim];
  for (at.j = 0; at.j < sequence.keys; ++at.j) {
    const double p = e.p[f.index_of(at)] = std::exp(s[at.j] - m) / sum;
    add(out, p * f.dropout(at), &f.v[key() * f.v_dim], f.v_dim);
  }
  const double* dout = &f.dout[row * f.v_dim];
  const double delta = dot(dout, out, f.v_dim);
  e.dsinks[at.head] -= delta * std::exp(sink - m) / sum;
  for (at.j = 0; at.j < sequence.keys; ++at.j) {
    const double p = e.p[f.index_of(at)];
    const double dp = f.dropout(at) * dot(dout, &f.v[key() * f.v_dim], f.v_dim);
    const double ds = e.ds[f.index_of(at)] = p * (dp - delta);
    add(&e.dv[key() * f.v_dim], p * f.dropout(at), dout, f.v_dim);
    add(&e.dq[row * f.dim], f.scale * ds, &f.k[key() * f.dim], f.dim);
    add(&e.dk[key() * f.dim], f.scale * ds, &f.q[row * f.dim], f.dim);
  }
}

}  // namespace

bool has_gpu() { return gpu::driver_version() != 0; }

Values noise(int64_t count, uint32_t seed) {
  std::mt19937 random(seed);
  Values values(count);
  for (double& x : values) x = (static_cast<int>(random() % 31) - 15) / 8.0;
  return values;
}

Buffer::Buffer(fulmen_dtype dtype, std::vector<uint8_t> bytes)
    : dtype_(dtype), bytes_(std::move(bytes)) {
  if (has_gpu()) mirror_ = std::make_unique<conformance::Mirror>(bytes_.data(), bytes_.size());
}

Values Buffer::values() {
  if (mirror_) mirror_->copy_back();
  Values result;
  for (size_t at = 0; at < bytes_.size(); at += bytes_of(dtype_)) {
    uint32_t bits = 0;
    std::memcpy(&bits, &bytes_[at], bytes_of(dtype_));
    result.push_back(dtype_ == FULMEN_FLOAT32 ? std::bit_cast<float>(bits)
                     : dtype_ == FULMEN_INT32 ? static_cast<double>(static_cast<int32_t>(bits))
                                              : conformance::decode(dtype_, bits));
  }
  return result;
}

Fixture::Fixture() {
  if (has_gpu()) scope_.emplace(0);
}

Buffer& Fixture::input(fulmen_dtype dtype, const Values& values) {
  std::vector<uint8_t> bytes(values.size() * bytes_of(dtype));
  for (size_t n = 0; n < values.size(); ++n) {
    const uint32_t bits = bits_of(dtype, values[n]);
    std::memcpy(&bytes[n * bytes_of(dtype)], &bits, bytes_of(dtype));
  }
  return buffers_.emplace_back(dtype, std::move(bytes));
}

Buffer& Fixture::output(fulmen_dtype dtype, int64_t count) {
  return buffers_.emplace_back(dtype, std::vector<uint8_t>(count * bytes_of(dtype), 0xff));
}

double Exact::lse(size_t row, double if_empty) const {
  return sum[row] == 0 ? if_empty : max[row] + std::log(sum[row]);
}

Formula::Formula(std::vector<Sequence> sequences, int q_tokens, int k_tokens, int heads,
                 int kv_heads, int dim, int v_dim)
    : sequences(std::move(sequences)),
      q_tokens(q_tokens),
      k_tokens(k_tokens),
      heads(heads),
      kv_heads(kv_heads),
      dim(dim),
      v_dim(v_dim),
      q(noise(int64_t{q_tokens} * heads * dim, 1)),
      k(noise(int64_t{k_tokens} * kv_heads * dim, 2)),
      v(noise(int64_t{k_tokens} * kv_heads * v_dim, 3)),
      dout(noise(int64_t{q_tokens} * heads * v_dim, 4)) {}

Formula Formula::dense(int batch, int queries, int keys, int heads, int kv_heads, int dim,
                       int v_dim) {
  std::vector<Sequence> sequences(batch);
  for (int n = 0; n < batch; ++n) sequences[n] = {n * queries, queries, n * keys, keys};
  return {sequences, batch * queries, batch * keys, heads, kv_heads, dim, v_dim};
}

int Formula::longest(int Sequence::*side) const {
  return std::ranges::max(sequences, {}, side).*side;
}

size_t Formula::index_of(const Place& at) const {
  size_t before = 0;
  for (int n = 0; n < at.n; ++n) {
    before += size_t{1} * heads * sequences[n].queries * sequences[n].keys;
  }
  if (at.n == std::ssize(sequences)) return before;
  const Sequence& own = sequences[at.n];
  return before + (size_t{1} * at.head * own.queries + at.i) * own.keys + at.j;
}

Exact Formula::solve() const {
  const size_t rows = size_t{1} * q_tokens * heads;
  const int count = static_cast<int>(sequences.size());
  const Values scores(index_of({count}));
  Exact e{Values(dout.size()), Values(q.size()), Values(k.size()),
          Values(v.size()),    Values(heads),    Values(rows, -kInfinity),
          Values(rows),        scores,           scores};
  for (int n = 0; n < count; ++n) {
    for (int head = 0; head < heads; ++head) {
      for (int i = 0; i < sequences[n].queries; ++i) solve_row(*this, {n, head, i}, e);
    }
  }
  return e;
}

void expect_close(const char* name, const Values& found, const Values& exact, double tolerance) {
  ASSERT_EQ(found.size(), exact.size()) << name;
  double size = 0.25;
  for (const double x : exact) size = std::abs(x) < 1e30 ? std::max(size, std::abs(x)) : size;
  for (size_t n = 0; n < exact.size(); ++n) {
    if (found[n] != exact[n]) {
      ASSERT_NEAR(found[n], exact[n], tolerance * size) << name << "[" << n << "]";
    }
  }
}

Values columns(const Values& rows, int width, int first, int count) {
  Values result;
  for (size_t n = 0; n < rows.size(); ++n) {
    const int column = static_cast<int>(n % width);
    if (column >= first && column < first + count) result.push_back(rows[n]);
  }
  return result;
}

}  // namespace fulmen::test
