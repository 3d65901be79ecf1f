#include "cpu/threads.hpp"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <fstream>
#include <sstream>
#include <string>
#include <thread>

namespace fulmen::cpu {
namespace {

// Whether the kernel says that this process has forked and not called exec since (PF_FORKNOEXEC, in
// the seventh field after the command's name). That finds a fork from before the library was
// loaded.
bool began_as_fork() {
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string skipped;
  for (int i = 0; i < 6; ++i) fields >> skipped;
  constexpr uint64_t kForkedWithoutExec = 0x40;
  uint64_t flags = 0;
  return (fields >> flags) && (flags & kForkedWithoutExec) != 0;
}

// In a forked child libgomp waits for ever for the threads of its parent's pool, whichever library
// started that. So a child never enters OpenMP.
class ForkWatch {
 public:
  ForkWatch() noexcept {
    const bool watching = pthread_atfork(nullptr, nullptr, [] { forked = true; }) == 0;
    try {
      if (!watching || began_as_fork()) forked = true;
    } catch (const std::exception&) {
      forked = true;
    }
  }

  static inline std::atomic<bool> forked{false};
};

const ForkWatch kForkWatch;

// The workers [first, end), to be run on threads that last for one call.
struct Share {
  void (*work)(void*, int32_t);
  void* context;
  int32_t first;
  int32_t end;
};

// Gives half of the share to a new thread, or does without if the system has none to give.
void* run_share(void* argument) {  // NOLINT(misc-no-recursion): the depth is log2 of the workers.
  const Share& share = *static_cast<const Share*>(argument);
  if (share.end - share.first == 1) {
    share.work(share.context, share.first);
    return nullptr;
  }
  Share kept = share;
  Share given = share;
  kept.end = given.first = share.first + (share.end - share.first) / 2;
  pthread_t thread{};
  const bool started = pthread_create(&thread, nullptr, run_share, &given) == 0;
  run_share(&kept);
  if (started) {
    pthread_join(thread, nullptr);
  } else {
    run_share(&given);
  }
  return nullptr;
}

// libgomp ends the threads of its pool that a team leaves out, and the next full team must start
// them again. So the team keeps its usual size, even if some members have nothing to do.
int32_t team_size(Crew crew) { return std::clamp(default_threads(), crew.workers, crew.threads); }

}  // namespace

int32_t default_threads() { return omp_get_max_threads(); }

const char* thread_source() {
  return ForkWatch::forked ? "started for each call, as this process is a fork" : "OpenMP";
}

std::string describe(Crew crew) {
  return std::to_string(crew.workers) + (crew.workers == 1 ? " thread" : " threads");
}

void run_workers(Crew crew, const fulmen_arguments& arguments, void (*work)(void*, int32_t),
                 void* context) {
  if (crew.workers <= 1) {
    work(context, 0);
  } else if (arguments.parallel_for != nullptr) {
    arguments.parallel_for(arguments.parallel_context, crew.workers, work, context);
  } else if (ForkWatch::forked) {
    Share everything{work, context, 0, crew.workers};
    run_share(&everything);
  } else {
#pragma omp parallel num_threads(team_size(crew))
    for (int32_t worker = omp_get_thread_num(); worker < crew.workers;
         worker += omp_get_num_threads()) {
      work(context, worker);
    }
  }
}

void wait_for_turn(const std::atomic<int32_t>& turn, int32_t mine) {
  // A turn lasts microseconds unless its holder has lost its core, perhaps to this thread.
  constexpr int kSpins = 1000;
  int spins = 0;
  while (turn.load(std::memory_order_acquire) != mine) {
    if (spins < kSpins) {
      ++spins;
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    } else {
      std::this_thread::yield();
    }
  }
}

}  // namespace fulmen::cpu
