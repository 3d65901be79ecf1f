// The whole interface from many threads at once, with mistakes among the calls.
#include <latch>
#include <thread>

#include "robustness/support.hpp"
#include "stand_in/driver.hpp"

namespace fulmen::test {
namespace {

constexpr int kThreads = 48;
constexpr int kRounds = 24;

void refuse_in_own_words(Problem problem, int thread) {
  problem.pass = 1000 + thread;
  fulmen_plan* plan = nullptr;
  EXPECT_EQ(fulmen_plan_create(&problem, &plan), FULMEN_INVALID_ARGUMENT);
  std::this_thread::yield();
  EXPECT_THAT(fulmen_last_error(), testing::StartsWith("pass is " + std::to_string(problem.pass)));
}

// Nothing has run before the threads start, so they also race to load each kernel.
TEST_P(EachDevice, ManyThreadsGetWhatOneThreadGets) {
  std::vector<Problem> problems;
  std::vector<Plan> shared;
  for (uint32_t seed = 0; seed < kRounds; ++seed) {
    Dice dice(seed);
    problems.push_back(valid_problem(dice, small_shape(dice), GetParam()));
    shared.emplace_back(problems.back());
  }
  std::vector<stand_in::Launch>& launches = stand_in_state()->launches;
  launches.clear();
  std::vector<std::vector<decltype(Call::memory)>> results(kThreads);
  std::latch start(kThreads);

  const auto work = [&](int thread) {
    stand_in::Stream stream{.id = 100U + thread};
    start.arrive_and_wait();
    for (int round = 0; round < kRounds; ++round) {
      const Plan own(problems[round]);
      const Plan& plan = thread % 2 == 0 ? shared[round] : own;
      if (thread % 3 == 0) plan.prepare();
      EXPECT_STREQ(plan.describe().kernel, own.describe().kernel);
      refuse_in_own_words(problems[round], thread);
      Call call(problems[round], plan);
      if (!is_cpu() && thread % 4 < 2) call.arguments.stream = &stream;
      EXPECT_EQ(fulmen_plan_run(plan.get(), nullptr), FULMEN_INVALID_ARGUMENT);
      EXPECT_EQ(fulmen_plan_run(plan.get(), &call.arguments), FULMEN_OK) << fulmen_last_error();
      results[thread].push_back(call.memory);
    }
    EXPECT_THAT(system_report(), testing::StartsWith("version: "));
  };
  {
    std::vector<std::jthread> threads(kThreads);
    for (int thread = 0; thread < kThreads; ++thread) threads[thread] = std::jthread(work, thread);
  }

  const size_t all_launches = std::exchange(launches, {}).size();
  for (int round = 0; round < kRounds; ++round) {
    const Call alone(problems[round], shared[round]);
    shared[round].run(alone.arguments);
    for (const auto& result : results) EXPECT_TRUE(result[round] == alone.memory) << round;
  }
  EXPECT_EQ(all_launches, kThreads * launches.size());
  EXPECT_EQ(launches.empty(), is_cpu());
}

}  // namespace
}  // namespace fulmen::test
