// Hands numbered tasks to threads.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include "fulmen/fulmen.h"

namespace fulmen::cpu {

int32_t default_threads();

// What runs the workers of a call that brings no parallel_for, for people to read.
const char* thread_source();

struct Crew {
  int32_t threads;  // The most that may be woken.
  int32_t workers;  // Those that the problem keeps busy. Each has its own scratch.
};

// As "4 threads".
std::string describe(Crew crew);

// Calls work(context, worker) for each worker, on the caller's threads if it brought any.
void run_workers(Crew crew, const fulmen_arguments& arguments, void (*work)(void*, int32_t),
                 void* context);

// Calls body(worker, task), which must not throw, for each task in [0, tasks). Tasks start in
// order, so one may wait for an earlier one even if the workers run one after another.
template <class Body>
void for_each_task(Crew crew, const fulmen_arguments& arguments, int64_t tasks, const Body& body) {
  struct Queue {
    const Body& body;
    int64_t tasks;
    std::atomic<int64_t> next{0};
  } queue{body, tasks};
  if (tasks < crew.workers) crew.workers = static_cast<int32_t>(tasks);
  const auto drain = [](void* context, int32_t worker) {
    Queue& shared = *static_cast<Queue*>(context);
    for (int64_t task = shared.next++; task < shared.tasks; task = shared.next++) {
      shared.body(worker, task);
    }
  };
  run_workers(crew, arguments, drain, &queue);
}

// Returns once `turn` holds `mine`, and sees what was written before that was released.
void wait_for_turn(const std::atomic<int32_t>& turn, int32_t mine);

}  // namespace fulmen::cpu
