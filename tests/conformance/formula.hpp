// Attention from its formula, one row at a time. In double it is the reference. In float it is
// plain attention in the input type: each step sums in fp32 and rounds its result to that type.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <type_traits>

#include "conformance/reference.hpp"
#include "conformance/rows.hpp"

namespace fulmen::conformance {

// The type whose roundings a result may carry. A GPU widens 8-bit inputs to bf16.
inline fulmen_dtype working_type(const Attention& a, Device device) {
  if (!has_eight_bits(a.c.dtype)) return a.c.dtype;
  return device != Device::kCpu ? FULMEN_BFLOAT16 : a.out.dtype();
}

// A tensor of sums, and the sums of their terms' sizes.
template <class Real>
struct Sums {
  explicit Sums(const Array& like, const Array& tail = {}, Real start = 0)
      : value(like.shape()[0] * like.shape()[1] * like.shape()[2] *
                  (like.shape()[3] + tail.shape()[3]),
              start),
        size(value.size()) {}

  void add(size_t place, Real term, Real term_size) {
    value[place] += term;
    size[place] += term_size;
  }

  void add(size_t row, int dim, Real weight, Real weight_size, const Real* x) {
    Real* values = &value[row * dim];
    for (int d = 0; d < dim; ++d) values[d] += weight * x[d];
    // Only the reference's sizes are read.
    if constexpr (std::is_same_v<Real, double>) {
      Real* sizes = &size[row * dim];
      for (int d = 0; d < dim; ++d) sizes[d] += weight_size * std::abs(x[d]);
    }
  }

  std::vector<Real> value;
  std::vector<Real> size;
};

// A dot product as an H100's tensor cores sum it: 16 products and the sum so far at a time, each
// cut off 25 bits below the largest exponent, and the result cut to fp32. They never round up, so
// with terms of one sign they drift several times as far as a CPU does. FP8 tensor cores take 32
// products at a time, and keep 13 bits at both cuts.
template <class Real>
double tensor_core_dot(const Real* a, const Real* b, int dim, bool eight_bit) {
  const int step = eight_bit ? 32 : 16;
  const int bits = eight_bit ? 13 : 25;
  const auto cut = [](double x, int last_bit) {
    return std::ldexp(std::trunc(std::ldexp(x, -last_bit)), last_bit);
  };
  const auto exponent = [](double x) { return std::isnormal(x) ? std::ilogb(x) : -1000; };
  double sum = 0;
  for (int first = 0; first < dim; first += step) {
    const int end = std::min(first + step, dim);
    int top = exponent(sum);
    for (int d = first; d < end; ++d) top = std::max(top, exponent(a[d]) + exponent(b[d]));
    sum = cut(sum, top - bits);
    for (int d = first; d < end; ++d) sum += cut(double{a[d]} * b[d], top - bits);
    sum = cut(sum, exponent(sum) - std::min(bits, 23));
  }
  return sum;
}

template <class Real>
class Formula {
  using Vector = std::vector<Real>;
  static constexpr bool kIsPlain = std::is_same_v<Real, float>;

  const Case& c_;
  Device device_;
  fulmen_dtype working_;
  Real coarseness_;  // A rounding to the working type, in roundings to fp32.
  Real scale_;
  Vector q_, k_, v_, dout_, dlse_;

 public:
  Sums<Real> out, lse, row_max, row_sum, weights, dq, dk, dv, dsinks;
  std::array<Sums<Real>, 3> dbiases;

  Formula(const Attention& a, Device device)
      : c_(a.c),
        device_(device),
        working_(working_type(a, device)),
        coarseness_(static_cast<Real>(unit_roundoff(working_) / unit_roundoff(FULMEN_FLOAT32))),
        scale_(a.c.scale.value_or(static_cast<float>(1 / std::sqrt(a.c.qk_dim)))),
        q_(read(real_values(a, a.q), false, a.c.reading.is_present())),
        k_(read(real_values(a, a.k), a.c.cache.is_present, changes_keys())),
        v_(read(real_values(a, a.v), a.c.cache.is_present, changes_keys())),
        dout_(read(real_values(a, a.dout))),
        dlse_(convert(a.dlse.values())),
        out(a.out),
        lse(a.lse, {}, -kInfinity),
        row_max(a.lse, {}, -kInfinity),
        row_sum(a.lse),
        weights(a.weights),
        dq(a.q, a.q_tail),
        dk(a.k, a.k_tail),
        dv(a.v),
        dsinks(a.dsinks),
        dbiases{Sums<Real>(a.dbias), Sums<Real>(a.dbias2), Sums<Real>(a.drelative_bias)} {}

  void add(const Row& row) {
    if (row.keys.empty() && row.sink.value_or(-kInfinity) == -kInfinity) return;
    Softmax softmax;
    const Real* q = &q_[row.query * c_.qk_dim];
    Vector products = dots(q, k_, row.keys, c_.qk_dim);
    for (size_t j = 0; kIsPlain && on_eight_bit_cores() && j < products.size(); ++j) {
      products[j] =
          static_cast<Real>(tensor_core_dot(q, &k_[row.keys[j] * c_.qk_dim], c_.qk_dim, true));
    }
    find_statistics(row, products, softmax);
    find_weights(row, products, softmax);
    for (size_t j = 0; j < row.keys.size(); ++j) {
      const Real p = softmax.p[j];
      const Real size = p * (1 + softmax.doubt[j]);
      const Real factor = kept(row, j) * (c_.out_scale == 0 ? 1 : c_.out_scale);
      out.add(row.query, c_.v_dim, p * factor, size * std::abs(factor),
              &v_[row.keys[j] * c_.v_dim]);
      if (!row.weight_places.empty()) {
        weights.add(row.weight_places[j], p, size + p * softmax.product_doubt);
      }
    }
    if (c_.has_backward()) backward(row, softmax);
  }

 private:
  // An fp32 rounding of a score is the same relative error in its weight. A doubt is the size of
  // such errors, in roundings to the working type.
  struct Softmax {
    Vector p;
    Vector doubt;            // From adding the terms.
    Real product_doubt = 0;  // From the largest dot product.
    Real sink = 0;           // Its weight.
    Vector slope;            // Of softcap.
  };

  bool on_eight_bit_cores() const { return device_ == Device::kEightBitCores; }

  static Vector convert(const Values& values) { return {values.begin(), values.end()}; }

  bool changes_keys() const {
    const ReadingForm& form = c_.reading;
    return form.pairs + form.k_groups + form.v_groups > 0 ||
           (form.is_present() && has_eight_bits(c_.dtype));
  }

  // A cache's scales apply to the sums, so its values are not rounded unless they change as they
  // are read.
  Vector read(const Values& values, bool is_cache = false, bool changes = false) const {
    Vector all = convert(values);
    if (changes || (has_eight_bits(c_.dtype) && !is_cache &&
                    (device_ == Device::kGpu || (on_eight_bit_cores() && c_.has_backward())))) {
      for (Real& x : all) x = narrow(x);
    }
    return all;
  }

  static Real kept(const Row& row, size_t j) {
    return row.kept.empty() ? 1 : static_cast<Real>(row.kept[j]);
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
    if (!kIsPlain) return x;
    const auto rounded = static_cast<Real>(round_to(working_, x));
    return std::isinf(rounded) ? x : rounded;
  }

  Real capped(Real s) const { return c_.softcap == 0 ? s : c_.softcap * std::tanh(s / c_.softcap); }

  // `rounded` gains the size of every step that fp32 cannot take exactly.
  static Real with_terms(Real s, const Row& row, size_t j, Real& rounded) {
    for (const Term& term : row.terms) {
      if (term.values.empty()) continue;
      const auto x = static_cast<Real>(term.values[j]);
      s += x;
      if (static_cast<float>(x) != x) rounded += std::abs(x);
      if (static_cast<float>(s) != s) rounded += std::abs(s);
    }
    return s;
  }

  void find_statistics(const Row& row, const Vector& products, Softmax& softmax) {
    const Real* q = &q_[row.query * c_.qk_dim];
    Vector s(products.size());
    softmax.doubt.assign(s.size(), 0);
    const auto sink = static_cast<Real>(row.sink.value_or(-kInfinity));
    Real max = -kInfinity;
    size_t best = 0;
    for (size_t j = 0; j < s.size(); ++j) {
      s[j] = capped(products[j] * scale_);
      if (c_.softcap != 0) softmax.doubt[j] = std::abs(s[j]);
      s[j] = with_terms(s[j], row, j, softmax.doubt[j]);
      if (s[j] > max) best = j;
      if (s[j] > max || std::isnan(s[j])) max = s[j];
    }
    Real reported_max = max;
    Real product_size = 0;
    Real rounded = 0;
    if (std::isfinite(max) && max > sink - 40) {
      const Real* k = &k_[row.keys[best] * c_.qk_dim];
      const Real product = products[best] * scale_;
      product_size = std::abs(product) + std::abs(scale_) * spread(q, k, c_.qk_dim, FULMEN_FLOAT32);
      rounded = softmax.doubt[best];
      if (device_ == Device::kGpu && working_ != FULMEN_FLOAT32) {
        // Only the fp32 statistics are fine enough to show how the score was summed.
        const Real summed = scale_ * static_cast<Real>(tensor_core_dot(q, k, c_.qk_dim, false));
        Real ignored = 0;
        if (kIsPlain) reported_max = with_terms(capped(summed), row, best, ignored);
      }
    }
    max = std::max(max, sink);
    reported_max = std::max(reported_max, sink);
    Real sum = row.sink ? std::exp(sink - max) : 0;
    for (size_t j = 0; j < s.size(); ++j) {
      const Real weight = std::exp(s[j] - max);
      sum += weight;
      rounded = std::max(rounded, weight * softmax.doubt[j]);
    }
    const bool has_terms =
        row.sink || rounded > 0 || (!s.empty() && max != products[best] * scale_);
    // Exact scores may be of any size. There a rounding of a score, as in a fused s * scale - max,
    // counts for no more than a rounding of the weight to the input type.
    const Real sum_size =
        (c_.score_shift ? std::min(1 + product_size, coarseness_) : 1 + product_size) +
        (has_terms ? std::min(std::abs(max), coarseness_) : 0);
    for (Real& doubt : softmax.doubt) doubt = (doubt + rounded) / coarseness_;
    softmax.product_doubt = sum_size / coarseness_;

    const Real size = product_size + rounded + (has_terms ? std::abs(max) : 0);
    row_max.value[row.statistic] = reported_max;
    row_max.size[row.statistic] = size;
    row_sum.value[row.statistic] = sum;
    row_sum.size[row.statistic] = sum * (sum_size + rounded);
    lse.value[row.statistic] = reported_max + std::log(sum);
    lse.size[row.statistic] = size + std::log(sum) + (has_terms ? 1 : 0);
    // There a rounding of a product is 2^-14 of it, and not fp32's 2^-24.
    if (on_eight_bit_cores()) lse.size[row.statistic] += 1024 * product_size;
  }

  // The plain version rounds the product and softcap, but adds the terms in fp32. Rounding large
  // scores to 16 bits would excuse anything.
  void find_weights(const Row& row, const Vector& products, Softmax& softmax) const {
    Vector& p = softmax.p = products;
    const auto sink = static_cast<Real>(row.sink.value_or(-kInfinity));
    Real max = sink;
    for (size_t j = 0; j < p.size(); ++j) {
      Real s = c_.score_shift ? p[j] * scale_ : narrow(p[j] * scale_);
      if (c_.softcap != 0) {
        const Real tanh = std::tanh(s / c_.softcap);
        softmax.slope.push_back(1 - tanh * tanh);
        s = c_.score_shift ? c_.softcap * tanh : narrow(c_.softcap * tanh);
      }
      Real ignored = 0;
      p[j] = with_terms(s, row, j, ignored);
      if (p[j] > max || std::isnan(p[j])) max = p[j];
    }
    softmax.sink = row.sink ? std::exp(sink - max) : 0;
    Real sum = softmax.sink;
    for (Real& x : p) sum += x = std::exp(x - max);
    softmax.sink /= sum;
    for (Real& x : p) {
      if (kIsPlain && has_eight_bits(c_.dtype)) x = static_cast<Real>(round_to(c_.dtype, x));
      x = narrow(x / sum);
    }
  }

  void backward(const Row& row, const Softmax& softmax) {
    const Vector& p = softmax.p;
    const Real* dout = &dout_[row.query * c_.v_dim];
    const Real dlse = c_.has_dlse ? dlse_[row.statistic] : 0;
    Vector dp = dots(dout, v_, row.keys, c_.v_dim);
    Real mean_doubt = 0;
    for (size_t j = 0; j < dp.size(); ++j) {
      dp[j] = narrow(dp[j]) * kept(row, j);
      mean_doubt += p[j] * softmax.doubt[j] * std::abs(dp[j]);
    }
    const Real mean = dot(p.data(), dp.data(), static_cast<int>(p.size()));
    const Real shared_size = std::abs(dlse) + std::abs(mean) + mean_doubt +
                             spread(dout, &out.value[row.query * c_.v_dim], c_.v_dim, working_);
    // From lse, a weight is exp(s - lse), and inherits the rounding of lse to fp32.
    const Real lse_doubt = c_.from_lse ? std::abs(lse.value[row.statistic]) / coarseness_ : 0;
    const std::array<Real, 3> multipliers{c_.bias.scale == 0 ? 1 : c_.bias.scale,
                                          c_.bias2.scale == 0 ? 1 : c_.bias2.scale, 1};
    for (size_t j = 0; j < p.size(); ++j) {
      const size_t key = row.keys[j];
      const Real p_size = p[j] * (1 + lse_doubt + softmax.doubt[j]);
      const Real ds = narrow(p[j] * (dp[j] - mean + dlse));
      const Real ds_size = p_size * (std::abs(dp[j]) + shared_size);
      for (size_t n = 0; n < dbiases.size(); ++n) {
        if (dbiases[n].value.empty()) continue;
        dbiases[n].add(row.terms[1 + n].places[j], multipliers[n] * ds,
                       std::abs(multipliers[n]) * ds_size * (1 + softmax.product_doubt));
      }
      const Real dproduct = scale_ * (c_.softcap == 0 ? ds : narrow(ds * softmax.slope[j]));
      const Real dproduct_size = std::abs(scale_) * ds_size;
      dv.add(key, c_.v_dim, p[j] * kept(row, j), p_size * kept(row, j), dout);
      dq.add(row.query, c_.qk_dim, dproduct, dproduct_size, &k_[key * c_.qk_dim]);
      dk.add(key, c_.qk_dim, dproduct, dproduct_size, &q_[row.query * c_.qk_dim]);
    }
    if (dsinks.value.empty()) return;
    const Real doubt =
        lse_doubt + row_sum.size[row.statistic] / row_sum.value[row.statistic] / coarseness_;
    dsinks.add(row.head, softmax.sink * (dlse - mean), softmax.sink * shared_size * (1 + doubt));
  }
};

}  // namespace fulmen::conformance
