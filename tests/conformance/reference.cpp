#include "conformance/reference.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <type_traits>

#include "problem/error.hpp"

namespace fulmen::conformance {
namespace {

struct Sequence {
  int first_query;
  int queries;
  int first_key;
  int keys;
};

std::optional<Sequence> sequence_of(const Case& c, int token) {
  if (c.q_offsets.empty()) return Sequence{0, c.queries, 0, c.keys};
  for (size_t n = 0; n + 1 < c.q_offsets.size(); ++n) {
    const int queries = c.q_lengths.empty() ? c.q_offsets[n + 1] - c.q_offsets[n] : c.q_lengths[n];
    const int keys = c.k_lengths.empty() ? c.k_offsets[n + 1] - c.k_offsets[n] : c.k_lengths[n];
    if (c.q_offsets[n] <= token && token < c.q_offsets[n] + queries) {
      return Sequence{c.q_offsets[n], queries, c.k_offsets[n], keys};
    }
  }
  return std::nullopt;
}

// The tokens of k that a token of q sees.
std::vector<int> visible_keys(const Case& c, int batch, int token) {
  std::vector<int> seen;
  const std::optional<Sequence> sequence = sequence_of(c, token);
  if (!sequence) return seen;
  const int64_t i = token - sequence->first_query;
  const auto position = [&](fulmen_bound bound) {
    return bound.anchor == FULMEN_TOP_LEFT ? i : i + sequence->keys - sequence->queries;
  };
  const size_t range = (c.ranges_by_batch ? batch : 0) * (c.ranges_by_query ? c.queries : 1) +
                       (c.ranges_by_query ? token : 0);
  for (int j = 0; j < sequence->keys; ++j) {
    if (c.left.anchor != FULMEN_UNBOUNDED && j < position(c.left) - c.left.distance) continue;
    if (c.right.anchor != FULMEN_UNBOUNDED && j > position(c.right) + c.right.distance) continue;
    if (!c.ranges.empty() && (j < c.ranges[2 * range] || j >= c.ranges[2 * range + 1])) continue;
    seen.push_back(sequence->first_key + j);
  }
  return seen;
}

// Where one query's row starts in each tensor, in rows.
struct Row {
  size_t query;
  size_t statistic;
  std::vector<size_t> keys;
};

void for_each_row(const Case& c, const std::function<void(const Row&)>& visit) {
  for (int batch = 0; batch < c.batch; ++batch) {
    const size_t b = batch;
    for (int token = 0; token < c.queries; ++token) {
      const std::vector<int> seen = visible_keys(c, batch, token);
      for (int head = 0; head < c.heads; ++head) {
        Row row{(b * c.queries + token) * c.heads + head, (b * c.heads + head) * c.queries + token};
        for (const int key : seen) {
          row.keys.push_back((b * c.keys + key) * c.kv_heads + head / (c.heads / c.kv_heads));
        }
        visit(row);
      }
    }
  }
}

// A tensor of sums, and the sums of their terms' sizes.
template <class Real>
struct Sums {
  explicit Sums(size_t count, Real start = 0) : value(count, start), size(count) {}

  void add(size_t row, int dim, Real weight, Real weight_size, const Real* x) {
    Real* values = &value[row * dim];
    Real* sizes = &size[row * dim];
    for (int d = 0; d < dim; ++d) {
      values[d] += weight * x[d];
      sizes[d] += weight_size * std::abs(x[d]);
    }
  }

  std::vector<Real> value;
  std::vector<Real> size;
};

// A dot product as an H100's tensor cores sum it: 16 products and the sum so far at a time, each
// cut off 25 bits below the largest exponent, and the result cut to fp32. They never round up, so
// with terms of one sign they drift several times as far as a CPU does.
template <class Real>
double tensor_core_dot(const Real* a, const Real* b, int dim) {
  const auto cut = [](double x, int last_bit) {
    return std::ldexp(std::trunc(std::ldexp(x, -last_bit)), last_bit);
  };
  const auto exponent = [](double x) { return std::isnormal(x) ? std::ilogb(x) : -1000; };
  double sum = 0;
  for (int first = 0; first < dim; first += 16) {
    const int end = std::min(first + 16, dim);
    int top = exponent(sum);
    for (int d = first; d < end; ++d) top = std::max(top, exponent(a[d]) + exponent(b[d]));
    sum = cut(sum, top - 25);
    for (int d = first; d < end; ++d) sum += cut(double{a[d]} * b[d], top - 25);
    sum = cut(sum, exponent(sum) - 23);
  }
  return sum;
}

// In double it is the reference. In float it is plain attention in the input type: each step sums
// in fp32 and rounds its result to that type.
template <class Real>
class Formula {
  using Vector = std::vector<Real>;

  const Case& c_;
  Device device_;
  Real scale_;
  Vector q_, k_, v_, dout_, dlse_;

 public:
  Sums<Real> out, lse, row_max, row_sum, dq, dk, dv;

  explicit Formula(const Attention& a, Device device = Device::kCpu)
      : c_(a.c),
        device_(device),
        scale_(a.c.scale.value_or(static_cast<float>(1 / std::sqrt(a.c.qk_dim)))),
        q_(read(a.q)),
        k_(read(a.k)),
        v_(read(a.v)),
        dout_(read(a.dout)),
        dlse_(read(a.dlse)),
        out(dout_.size()),
        lse(dlse_.size(), -kInfinity),
        row_max(dlse_.size(), -kInfinity),
        row_sum(dlse_.size()),
        dq(q_.size()),
        dk(k_.size()),
        dv(v_.size()) {
    for_each_row(c_, [&](const Row& row) {
      if (row.keys.empty()) return;
      const Vector p = forward(row);
      if (c_.has_backward()) backward(row, p);
    });
    for (Sums<Real>* result : {&out, &dq, &dk, &dv}) {
      for (Real& x : result->value) x = narrow(x);
    }
  }

 private:
  static Vector read(const Array& array) {
    const Values values = array.values();
    return {values.begin(), values.end()};
  }

  static Real dot(const Real* a, const Real* b, int dim) {
    return std::inner_product(a, a + dim, b, Real{0});
  }

  // The dot product of `a` with each of the rows. Several run at once, to hide the adder's latency.
  static Vector dots(const Real* a, const Vector& matrix, const std::vector<size_t>& rows,
                     int dim) {
    constexpr size_t kAtOnce = 4;
    Vector all(rows.size() + kAtOnce);
    for (size_t first = 0; first < rows.size(); first += kAtOnce) {
      std::array<const Real*, kAtOnce> b{};
      std::array<Real, kAtOnce> sums{};
      for (size_t i = 0; i < kAtOnce; ++i)
        b[i] = &matrix[rows[std::min(first + i, rows.size() - 1)] * dim];
      for (int d = 0; d < dim; ++d) {
        for (size_t i = 0; i < kAtOnce; ++i) sums[i] += a[d] * b[i][d];
      }
      std::ranges::copy(sums, &all[first]);
    }
    all.resize(rows.size());
    return all;
  }

  // The size of a dot product's terms, for a result of this type. In a 16-bit type only its factors
  // are rounded, each on its own, so the tighter root of the sum of squares serves.
  static Real spread(const Real* a, const Real* b, int dim, fulmen_dtype result) {
    double sizes = 0;
    double squares = 0;
    for (int d = 0; d < dim; ++d) {
      const double term = double{a[d]} * b[d];
      sizes += std::abs(term);
      squares += term * term;
    }
    return static_cast<Real>(result == FULMEN_FLOAT32 ? sizes : std::sqrt(squares));
  }

  // Scores that overflow the input type stay in fp32, or the plain version would excuse anything.
  Real narrow(Real x) const {
    if (std::is_same_v<Real, double>) return x;
    const auto rounded = static_cast<Real>(round_to(c_.dtype, x));
    return std::isinf(rounded) ? x : rounded;
  }

  Vector forward(const Row& row) {
    const Real* q = &q_[row.query * c_.qk_dim];
    Vector p = dots(q, k_, row.keys, c_.qk_dim);
    Real max = -kInfinity;
    Real size = 0;
    size_t best_key = row.keys[0];
    for (size_t j = 0; j < p.size(); ++j) {
      const size_t key = row.keys[j];
      const Real s = p[j] *= scale_;
      if (s > max) {
        best_key = key;
        size = std::abs(s) +
               std::abs(scale_) * spread(q, &k_[key * c_.qk_dim], c_.qk_dim, FULMEN_FLOAT32);
      }
      if (s > max || std::isnan(s)) max = s;
    }
    Real sum = 0;
    for (const Real s : p) sum += std::exp(s - max);
    // Only the fp32 statistics are fine enough to show how the score was summed.
    const bool on_tensor_cores = device_ == Device::kGpu && c_.dtype != FULMEN_FLOAT32;
    const Real reported_max =
        on_tensor_cores && std::isfinite(max)
            ? scale_ * static_cast<Real>(tensor_core_dot(q, &k_[best_key * c_.qk_dim], c_.qk_dim))
            : max;
    row_max.value[row.statistic] = reported_max;
    row_max.size[row.statistic] = size;
    row_sum.value[row.statistic] = sum;
    // An fp32 rounding of a score, as in a fused s * scale - max, is the same relative error in its
    // weight. Exact scores may be of any size, so there it counts for no more than a rounding of
    // the weight to the input type.
    const auto most = static_cast<Real>(unit_roundoff(c_.dtype) / unit_roundoff(FULMEN_FLOAT32));
    row_sum.size[row.statistic] = sum * (c_.score_shift ? std::min(1 + size, most) : 1 + size);
    lse.value[row.statistic] = reported_max + std::log(sum);
    lse.size[row.statistic] = size + std::log(sum);

    sum = 0;
    // Rounding shifted scores to 16 bits would excuse anything too.
    for (Real& s : p) sum += s = std::exp(c_.score_shift ? s - max : narrow(s) - narrow(max));
    for (size_t j = 0; j < p.size(); ++j) {
      p[j] = narrow(p[j] / sum);
      out.add(row.query, c_.v_dim, p[j], p[j], &v_[row.keys[j] * c_.v_dim]);
    }
    return p;
  }

  void backward(const Row& row, const Vector& p) {
    const Real* dout = &dout_[row.query * c_.v_dim];
    const Real dlse = c_.has_dlse ? dlse_[row.statistic] : 0;
    Vector dp = dots(dout, v_, row.keys, c_.v_dim);
    for (Real& x : dp) x = narrow(x);
    const Real mean = dot(p.data(), dp.data(), static_cast<int>(p.size()));
    const Real shared_size = std::abs(dlse) + std::abs(mean) +
                             spread(dout, &out.value[row.query * c_.v_dim], c_.v_dim, c_.dtype);
    // From lse, a weight is exp(s - lse), and inherits the rounding of lse to fp32 as a relative
    // error.
    const auto lse_share =
        static_cast<Real>(c_.from_lse ? std::abs(lse.value[row.statistic]) *
                                            unit_roundoff(FULMEN_FLOAT32) / unit_roundoff(c_.dtype)
                                      : 0);
    for (size_t j = 0; j < p.size(); ++j) {
      const size_t key = row.keys[j];
      const Real p_size = p[j] * (1 + lse_share);
      const Real ds = scale_ * narrow(p[j] * (dp[j] - mean + dlse));
      const Real ds_size = std::abs(scale_) * p_size * (std::abs(dp[j]) + shared_size);
      dv.add(key, c_.v_dim, p[j], p_size, dout);
      dq.add(row.query, c_.qk_dim, ds, ds_size, &k_[key * c_.qk_dim]);
      dk.add(key, c_.qk_dim, ds, ds_size, &q_[row.query * c_.qk_dim]);
    }
  }
};

std::string compare(const char* name, const Array& array, const Sums<double>& exact,
                    const Sums<float>& plain) {
  constexpr double kRoundings = 3;
  const auto dtype = static_cast<fulmen_dtype>(array.layout().dtype);
  const Values got = array.values();
  double error = 0;
  double plain_error = 0;
  double size = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    const double want = exact.value[i];
    const bool must_be_exact = !std::isfinite(want) || exact.size[i] == 0;
    if (must_be_exact || !std::isfinite(got[i])) {
      if (got[i] == want || (std::isnan(got[i]) && std::isnan(want))) continue;
      return concat(name, "[", i, "] is ", got[i], ", not ", want);
    }
    error = std::max(error, std::abs(got[i] - want));
    plain_error = std::max(plain_error, std::abs(plain.value[i] - want));
    size = std::max(size, exact.size[i]);
  }
  const double floor = kRoundings * unit_roundoff(dtype) * size + smallest(dtype);
  if (error > 2 * plain_error + floor) {
    return concat(name, " is off by ", error, ", plain attention by ", plain_error,
                  ", and the floor is ", floor);
  }
  return array.padding_is_untouched() ? "" : concat("the padding of ", name, " was written");
}

// Marks the rows of one packed tensor's sequences.
void mark_sequences(const std::vector<int32_t>& offsets, const std::vector<int32_t>& lengths,
                    const std::function<void(size_t token)>& mark) {
  for (size_t n = 0; n + 1 < offsets.size(); ++n) {
    const int32_t end = lengths.empty() ? offsets[n + 1] : offsets[n] + lengths[n];
    for (int32_t token = offsets[n]; token < end; ++token) mark(token);
  }
}

void poison_rows(Array& array, const std::vector<bool>& used) {
  Values values = array.values();
  for (size_t i = 0; i < values.size(); ++i) {
    if (!used[i / array.shape()[3]]) values[i] = kNaN;
  }
  array.assign(values);
}

}  // namespace

void poison_unused_rows(Attention& attention) {
  const Case& c = attention.c;
  if (c.poison == Poison::kNone || (c.poison == Poison::kOutsideSequences && c.q_offsets.empty()))
    return;
  const size_t batch = c.batch;
  std::vector<bool> queries(batch * c.queries * c.heads);
  std::vector<bool> statistics(queries.size());
  std::vector<bool> keys(batch * c.keys * c.kv_heads);
  if (c.poison == Poison::kHidden) {
    for_each_row(c, [&](const Row& row) {
      queries[row.query] = statistics[row.statistic] = !row.keys.empty();
      for (const size_t key : row.keys) keys[key] = true;
    });
  } else {
    mark_sequences(c.q_offsets, c.q_lengths, [&](size_t token) {
      for (size_t head = 0; head < static_cast<size_t>(c.heads); ++head) {
        queries[token * c.heads + head] = statistics[head * c.queries + token] = true;
      }
    });
    mark_sequences(c.k_offsets, c.k_lengths, [&](size_t token) {
      for (int head = 0; head < c.kv_heads; ++head) keys[token * c.kv_heads + head] = true;
    });
  }
  poison_rows(attention.q, queries);
  poison_rows(attention.dout, queries);
  poison_rows(attention.dlse, statistics);
  poison_rows(attention.k, keys);
  poison_rows(attention.v, keys);
}

std::string compare_with_reference(const Attention& a, Device device) {
  const Formula<double> exact(a);
  const Formula<float> plain(a, device);
  std::string breach = compare("out", a.out, exact.out, plain.out);
  const auto next = [&](bool is_written, const auto&... arguments) {
    if (breach.empty() && is_written) breach = compare(arguments...);
  };
  next(a.c.has_lse(FULMEN_FORWARD), "lse", a.lse, exact.lse, plain.lse);
  next(a.c.has_max_and_sum(FULMEN_FORWARD), "row_max", a.row_max, exact.row_max, plain.row_max);
  next(a.c.has_max_and_sum(FULMEN_FORWARD), "row_sum", a.row_sum, exact.row_sum, plain.row_sum);
  next(a.c.has_backward(), "dq", a.dq, exact.dq, plain.dq);
  next(a.c.has_backward(), "dk", a.dk, exact.dk, plain.dk);
  next(a.c.has_backward(), "dv", a.dv, exact.dv, plain.dv);
  return breach;
}

}  // namespace fulmen::conformance
