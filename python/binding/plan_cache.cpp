#include "plan_cache.hpp"

#include <cstdlib>
#include <list>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>

#include "status.hpp"

namespace fulmen::python {
namespace {

class PlanCache {
 public:
  SharedPlan find(std::string_view problem) {
    const auto found = index_.find(problem);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->plan;
  }

  void keep(std::string_view problem, const SharedPlan& plan) {
    if (index_.contains(problem)) return;
    entries_.push_front({std::string(problem), plan});
    index_.emplace(entries_.front().problem, entries_.begin());
    if (entries_.size() > kCapacity) {
      index_.erase(entries_.back().problem);
      entries_.pop_back();
    }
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

struct Caches {
  std::mutex mutex;
  std::map<std::string, PlanCache> by_family;
};

}  // namespace

fulmen_status find_plan(const Description& description, SharedPlan& plan) {
  // A plan depends on this variable too, so each of its values has a cache.
  const char* family =
      description.device().type == FULMEN_CUDA ? std::getenv("FULMEN_GPU_KERNELS") : nullptr;
  // Never destroyed: daemon threads may still call while the process exits.
  static auto* const caches = new Caches;
  std::unique_lock lock(caches->mutex);
  PlanCache& cache = caches->by_family[family == nullptr ? "" : family];
  plan = cache.find(description.bytes());
  if (plan != nullptr) return FULMEN_OK;

  lock.unlock();
  const fulmen_problem problem = description.problem();
  fulmen_plan* created = nullptr;
  const fulmen_status status = fulmen_plan_create(&problem, &created);
  if (status != FULMEN_OK) return status;
  plan = {created, fulmen_plan_destroy};
  lock.lock();
  cache.keep(description.bytes(), plan);
  return FULMEN_OK;
}

SharedPlan plan_for(const Description& description) {
  SharedPlan plan;
  check(find_plan(description, plan));
  return plan;
}

}  // namespace fulmen::python
