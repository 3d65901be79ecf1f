#include "plan_cache.hpp"

#include <cstdlib>
#include <list>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>

#include "status.hpp"

namespace fulmen::python {
namespace {

std::string_view bytes_of(const fulmen_problem& problem) {
  return {reinterpret_cast<const char*>(&problem), sizeof problem};
}

SharedPlan create_plan(const fulmen_problem& problem) {
  fulmen_plan* plan = nullptr;
  check(fulmen_plan_create(&problem, &plan));
  return {plan, fulmen_plan_destroy};
}

class PlanCache {
 public:
  SharedPlan get(const fulmen_problem& problem) {
    if (const auto found = index_.find(bytes_of(problem)); found != index_.end()) {
      entries_.splice(entries_.begin(), entries_, found->second);
      return found->second->plan;
    }
    entries_.push_front({problem, create_plan(problem)});
    index_.emplace(bytes_of(entries_.front().problem), entries_.begin());
    if (entries_.size() > kCapacity) {
      index_.erase(bytes_of(entries_.back().problem));
      entries_.pop_back();
    }
    return entries_.front().plan;
  }

 private:
  struct Entry {
    fulmen_problem problem;
    SharedPlan plan;
  };
  // A decoding loop brings a new problem with every step, so the cache needs a bound.
  static constexpr size_t kCapacity = 256;

  std::list<Entry> entries_;  // The most recently used is first.
  std::unordered_map<std::string_view, std::list<Entry>::iterator> index_;
};

}  // namespace

SharedPlan plan_for(const fulmen_problem& problem) {
  // A plan depends on this variable too, so each of its values has a cache.
  const char* family = problem.device == FULMEN_CUDA ? std::getenv("FULMEN_GPU_KERNELS") : nullptr;
  // Never destroyed: daemon threads may still call while the process exits.
  static auto* const caches = new std::map<std::string, PlanCache>;
  return (*caches)[family == nullptr ? "" : family].get(problem);
}

}  // namespace fulmen::python
