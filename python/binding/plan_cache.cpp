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

SharedPlan create_plan(const fulmen_problem& problem) {
  fulmen_plan* plan = nullptr;
  check(fulmen_plan_create(&problem, &plan));
  return {plan, fulmen_plan_destroy};
}

class PlanCache {
 public:
  SharedPlan get(const Description& description) {
    if (const auto found = index_.find(description.bytes()); found != index_.end()) {
      entries_.splice(entries_.begin(), entries_, found->second);
      return found->second->plan;
    }
    entries_.push_front({std::string(description.bytes()), create_plan(description.problem())});
    index_.emplace(entries_.front().problem, entries_.begin());
    if (entries_.size() > kCapacity) {
      index_.erase(entries_.back().problem);
      entries_.pop_back();
    }
    return entries_.front().plan;
  }

 private:
  struct Entry {
    std::string problem;
    SharedPlan plan;
  };
  // A decoding loop brings a new problem with every step, so the cache needs a bound.
  static constexpr size_t kCapacity = 256;

  std::list<Entry> entries_;  // The most recently used is first.
  std::unordered_map<std::string_view, std::list<Entry>::iterator> index_;
};

}  // namespace

SharedPlan plan_for(const Description& description) {
  // A plan depends on this variable too, so each of its values has a cache.
  const char* family =
      description.device().type == FULMEN_CUDA ? std::getenv("FULMEN_GPU_KERNELS") : nullptr;
  // Never destroyed: daemon threads may still call while the process exits.
  static auto* const caches = new std::map<std::string, PlanCache>;
  return (*caches)[family == nullptr ? "" : family].get(description);
}

}  // namespace fulmen::python
