#include "conformance/reference.hpp"

#include "conformance/formula.hpp"
#include "problem/error.hpp"

namespace fulmen::conformance {
namespace {

struct Result {
  const char* name;
  const Array& array;
  const Sums<double>& exact;
  const Sums<float>& plain;
  bool is_written;
  const Array* tail = nullptr;
  // Whether a few elements may sum far more terms than the rest, as a table's ends do. Their floor
  // must then not excuse the others.
  bool is_uneven = false;
};

// What a group of elements may be off by.
struct Allowance {
  double plain_error = 0;
  double largest_size = 0;
  double total_size = 0;
  double count = 0;
};

// Whether an fp32 result went through the working type on its way. Only elements tell in which
// plain attention has more digits: one rounded dS times a power of two has none.
bool has_lost_its_digits(const Values& got, const Result& result, fulmen_dtype working) {
  const Sums<double>& exact = result.exact;
  size_t telling = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    if (round_to(working, got[i]) != got[i]) return false;
    const double plain = result.plain.value[i];
    const double lost = std::abs(round_to(working, plain) - plain);
    telling += lost > unit_roundoff(working) / 4 * exact.size[i] / 16 + smallest(working) ? 1 : 0;
  }
  return telling >= 512;
}

// `working` is the type that the result may have passed through, in parts.
std::string compare(const Result& result, fulmen_dtype working) {
  constexpr double kRoundings = 3;
  const char* name = result.name;
  const Array& array = result.array;
  const Array* tail = result.tail;
  const Sums<double>& exact = result.exact;
  const fulmen_dtype dtype = array.dtype();
  const Values got = tail == nullptr ? array.values() : joined(array, *tail);
  const auto must_be_exact = [&](size_t i) {
    return !std::isfinite(exact.value[i]) || exact.size[i] == 0 || !std::isfinite(got[i]);
  };
  // The statistics of rows full of a type's lowest value must not excuse those of the others.
  std::array<Allowance, 2> allowances{};
  const auto allowance_of = [&](size_t i) -> Allowance& {
    return allowances[exact.size[i] > 0x1p120 ? 1 : 0];
  };
  for (size_t i = 0; i < got.size(); ++i) {
    const double want = exact.value[i];
    if (must_be_exact(i)) {
      if (got[i] == round_to(dtype, want) || (std::isnan(got[i]) && std::isnan(want))) continue;
      return concat(name, "[", i, "] is ", got[i], ", not ", want);
    }
    const double rounded = round_to(dtype, result.plain.value[i]);
    const double plain = std::isinf(rounded) ? result.plain.value[i] : rounded;
    Allowance& allowance = allowance_of(i);
    allowance.plain_error = std::max(allowance.plain_error, std::abs(plain - want));
    allowance.largest_size = std::max(allowance.largest_size, exact.size[i]);
    allowance.total_size += exact.size[i];
    ++allowance.count;
  }
  const double rounding = std::max(unit_roundoff(dtype), unit_roundoff(working));
  // fp32's exponential may flush what lies below its normal numbers.
  const double least = std::max({smallest(dtype), smallest(working), 0x1p-110});
  std::string breach;
  double worst = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    if (must_be_exact(i)) continue;
    const auto& [plain_error, largest_size, total_size, count] = allowance_of(i);
    const double size = result.is_uneven
                            ? std::min(largest_size, 4 * exact.size[i] + total_size / count)
                            : largest_size;
    const double floor = kRoundings * rounding * size + least;
    const double error = std::abs(got[i] - exact.value[i]);
    if (error <= 2 * plain_error + floor || error <= worst) continue;
    worst = error;
    breach =
        concat(name, " is off by ", error, ", plain attention by ", plain_error,
               ", and the floor is ", floor, ": [", i, "] is ", got[i], ", not ", exact.value[i]);
  }
  if (!breach.empty()) return breach;
  if (dtype == FULMEN_FLOAT32 && working != dtype && has_lost_its_digits(got, result, working)) {
    return concat(name, " is fp32, but has only the digits of ", kTypeNames.at(working));
  }
  const bool is_intact =
      array.padding_is_untouched() && (tail == nullptr || tail->padding_is_untouched());
  return is_intact ? "" : concat("the padding of ", name, " was written");
}

}  // namespace

std::string compare_with_reference(const Attention& a, Device device) {
  Formula<double> exact(a, device);
  Formula<float> plain(a, device);
  for_each_row(a, true, [&](const Row& row) {
    if (a.c.cache.is_spoilt(row.sequence)) return;
    exact.add(row);
    plain.add(row);
  });
  const bool has_max = a.c.has_max_and_sum(FULMEN_FORWARD);
  const bool backward = a.c.has_backward();
  for (const Result& result : std::initializer_list<Result>{
           {"out", a.out, exact.out, plain.out, true},
           {"lse", a.lse, exact.lse, plain.lse, a.c.has_lse(FULMEN_FORWARD)},
           {"row_max", a.row_max, exact.row_max, plain.row_max, has_max},
           {"row_sum", a.row_sum, exact.row_sum, plain.row_sum, has_max},
           {"weights", a.weights, exact.weights, plain.weights, true},
           {"dq", a.dq, exact.dq, plain.dq, backward, &a.dq_tail},
           {"dk", a.dk, exact.dk, plain.dk, backward, &a.dk_tail},
           {"dv", a.dv, exact.dv, plain.dv, backward},
           {"dbias", a.dbias, exact.dbiases[0], plain.dbiases[0], backward, nullptr, true},
           {"dbias2", a.dbias2, exact.dbiases[1], plain.dbiases[1], backward, nullptr, true},
           {"drelative_bias", a.drelative_bias, exact.dbiases[2], plain.dbiases[2], backward,
            nullptr, true},
           {"dsinks", a.dsinks, exact.dsinks, plain.dsinks, backward}}) {
    if (!result.is_written || !result.array.is_present()) continue;
    const Array* array = &result.array;
    const bool is_statistic = array == &a.lse || array == &a.row_max || array == &a.row_sum;
    std::string breach = compare(result, is_statistic ? FULMEN_FLOAT32 : working_type(a, device));
    if (!breach.empty()) return breach;
  }
  return "";
}

}  // namespace fulmen::conformance
