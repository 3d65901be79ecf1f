// Problems for the tests of the public interface to start from.
#pragma once

#include <gmock/gmock.h>

#include <cstddef>
#include <limits>
#include <string>
#include <type_traits>
#include <vector>

#include "fulmen/fulmen.hpp"

namespace fulmen::test {

constexpr fulmen_dtype kFloat = FULMEN_FLOAT32;
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

struct Shape {
  int64_t batch = 2;
  int64_t queries = 5;
  int64_t keys = 7;
  int64_t heads = 4;
  int64_t kv_heads = 2;
  int64_t dim = 8;
  int64_t v_dim = 16;
  fulmen_dtype dtype = kFloat;
};

inline Problem forward_problem(const Shape& s = {}) {
  Problem problem;
  problem.q = compact(s.dtype, {s.batch, s.queries, s.heads, s.dim});
  problem.k = compact(s.dtype, {s.batch, s.keys, s.kv_heads, s.dim});
  problem.v = compact(s.dtype, {s.batch, s.keys, s.kv_heads, s.v_dim});
  problem.out = compact(s.dtype, {s.batch, s.queries, s.heads, s.v_dim});
  problem.lse = compact(kFloat, {s.batch, s.heads, s.queries});
  return problem;
}

inline Problem backward_problem(const Shape& s = {}) {
  Problem problem = forward_problem(s);
  problem.pass = FULMEN_BACKWARD;
  problem.dout = problem.out;
  problem.dq = problem.q;
  problem.dk = problem.k;
  problem.dv = problem.v;
  return problem;
}

// Two sequences.
inline Problem packed_problem() {
  Problem problem = forward_problem({.batch = 1});
  problem.q_offsets = problem.k_offsets = compact(FULMEN_INT32, {3});
  return problem;
}

inline size_t elements(const fulmen_layout& layout) {
  size_t count = 1;
  for (int axis = 0; axis < layout.rank; ++axis) count *= layout.shape[axis];
  return count;
}

// A compact fp32 forward problem with q = k = 0 and v[j] = j + 1, so that an output row is the mean
// of j + 1 over the keys that it sees. The outputs start as NaN.
struct Ramp {
  explicit Ramp(const Problem& problem)
      : plan(problem),
        q(elements(problem.q)),
        k(elements(problem.k)),
        v(elements(problem.v)),
        out(elements(problem.out), kNan),
        lse(elements(problem.lse), kNan),
        workspace(plan.workspace_bytes()) {
    const auto& shape = problem.v.shape;
    for (size_t i = 0; i < v.size(); ++i) {
      const size_t key = i / (shape[2] * shape[3]) % shape[1];
      v[i] = static_cast<float>(key + 1);
    }
    arguments.q = q.data();
    arguments.k = k.data();
    arguments.v = v.data();
    arguments.out = out.data();
    arguments.lse = lse.data();
    arguments.workspace = workspace.data();
    arguments.workspace_bytes = workspace.size();
  }

  void run() const { plan.run(arguments); }

  Plan plan;
  std::vector<float> q, k, v, out, lse;
  std::vector<std::byte> workspace;
  Arguments arguments;
};

// A function that plans the problem, with one field changed if that is given.
inline auto planning(const Problem& problem) {
  return [problem] { const Plan plan(problem); };
}

template <class Field>
auto planning(Problem problem, Field fulmen_problem::*field,
              const std::type_identity_t<Field>& value) {
  problem.*field = value;
  return planning(problem);
}

// Matches a function that throws an Error with this status and these words in its message.
inline auto Refuses(const std::string& words, fulmen_status status = FULMEN_INVALID_ARGUMENT) {
  return testing::Throws<Error>(
      testing::AllOf(testing::Property(&Error::status, status),
                     testing::Property(&Error::what, testing::HasSubstr(words))));
}

}  // namespace fulmen::test
