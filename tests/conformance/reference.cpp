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
};

struct Errors {
  double error = 0;
  size_t place = 0;
  double plain_error = 0;
  double size = 0;
};

// Whether an fp32 result went through the working type on its way.
bool has_lost_its_digits(const Values& got, const Sums<double>& exact, fulmen_dtype working) {
  size_t telling = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    if (round_to(working, got[i]) != got[i]) return false;
    const double lost = std::abs(round_to(working, exact.value[i]) - exact.value[i]);
    telling += lost > unit_roundoff(working) / 4 * exact.size[i] / 16 + smallest(working) ? 1 : 0;
  }
  return telling >= 512;
}

// `working` is the type that the result may have passed through, in parts.
std::string compare(const Result& result, fulmen_dtype working) {
  constexpr double kRoundings = 3;
  const auto& [name, array, exact, plain, is_written, tail] = result;
  const fulmen_dtype dtype = array.dtype();
  const Values got = tail == nullptr ? array.values() : joined(array, *tail);
  // The statistics of rows full of a type's lowest value must not excuse those of the others.
  std::array<Errors, 2> classes{};
  for (size_t i = 0; i < got.size(); ++i) {
    const double want = exact.value[i];
    const bool must_be_exact = !std::isfinite(want) || exact.size[i] == 0;
    if (must_be_exact || !std::isfinite(got[i])) {
      if (got[i] == round_to(dtype, want) || (std::isnan(got[i]) && std::isnan(want))) continue;
      return concat(name, "[", i, "] is ", got[i], ", not ", want);
    }
    Errors& errors = classes.at(exact.size[i] > 0x1p120 ? 1 : 0);
    if (std::abs(got[i] - want) > errors.error) errors.place = i;
    errors.error = std::max(errors.error, std::abs(got[i] - want));
    const double rounded = round_to(dtype, plain.value[i]);
    errors.plain_error = std::max(
        errors.plain_error, std::abs((std::isinf(rounded) ? plain.value[i] : rounded) - want));
    errors.size = std::max(errors.size, exact.size[i]);
  }
  for (const auto& [error, place, plain_error, size] : classes) {
    // fp32's exponential may flush what lies below its normal numbers.
    const double floor =
        kRoundings * std::max(unit_roundoff(dtype), unit_roundoff(working)) * size +
        std::max({smallest(dtype), smallest(working), 0x1p-110});
    if (error > 2 * plain_error + floor) {
      return concat(name, " is off by ", error, ", plain attention by ", plain_error,
                    ", and the floor is ", floor, ": [", place, "] is ", got[place], ", not ",
                    exact.value[place]);
    }
  }
  if (dtype == FULMEN_FLOAT32 && working != dtype && has_lost_its_digits(got, exact, working)) {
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
           {"dbias", a.dbias, exact.dbiases[0], plain.dbiases[0], backward},
           {"dbias2", a.dbias2, exact.dbiases[1], plain.dbiases[1], backward},
           {"drelative_bias", a.drelative_bias, exact.dbiases[2], plain.dbiases[2], backward},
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
