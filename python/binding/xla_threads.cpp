#include "xla_threads.hpp"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <new>

namespace fulmen::python {
namespace {

bool succeeded(const xla::Frame& frame, xla::Error* error) {
  if (error == nullptr) return true;
  auto destroy = xla::request<xla::DestroyError>(error);
  frame.api->destroy_error(&destroy);
  return false;
}

// The pool may be busy with callers like this one, so nobody waits for a thread that has yet to
// start: the caller takes every worker that no helper has. A late helper finds none left.
class Team {
 public:
  Team(int32_t workers, void (*task)(void*, int32_t), void* context)
      : workers_(workers), task_(task), context_(context) {}

  void work() {
    const DefaultArithmetic arithmetic;
    for (int32_t worker = next_++; worker < workers_; worker = next_++) {
      task_(context_, worker);
      const std::lock_guard lock(mutex_);
      if (++finished_ == workers_) all_finished_.notify_one();
    }
  }

  void wait() {
    std::unique_lock lock(mutex_);
    all_finished_.wait(lock, [&] { return finished_ == workers_; });
  }

 private:
  int32_t workers_;
  void (*task_)(void*, int32_t);
  void* context_;
  std::atomic<int32_t> next_ = 0;
  std::mutex mutex_;
  std::condition_variable all_finished_;
  int32_t finished_ = 0;
};

using SharedTeam = std::shared_ptr<Team>;

void help(void* team) {
  const std::unique_ptr<SharedTeam> owned(static_cast<SharedTeam*>(team));
  (*owned)->work();
}

bool recruit(const xla::Frame& frame, const SharedTeam& team) {
  auto* share = new (std::nothrow) SharedTeam(team);
  if (share == nullptr) return false;
  auto schedule = xla::request<xla::Schedule>(frame.context, help, share);
  if (succeeded(frame, frame.api->schedule(&schedule))) return true;
  delete share;
  return false;
}

}  // namespace

int32_t count_xla_threads(const xla::Frame& frame) {
  constexpr int64_t kMost = 1024;
  int64_t count = 1;
  auto query = xla::request<xla::CountThreads>(frame.context, &count);
  if (!succeeded(frame, frame.api->count_threads(&query))) return 1;
  return static_cast<int32_t>(std::clamp<int64_t>(count, 1, kMost));
}

void run_on_xla_threads(void* frame, int32_t workers, void (*task)(void*, int32_t),
                        void* task_context) {
  const auto team = std::make_shared<Team>(workers, task, task_context);
  int32_t members = 1;
  while (members < workers && recruit(*static_cast<const xla::Frame*>(frame), team)) ++members;
  team->work();
  team->wait();
}

}  // namespace fulmen::python
