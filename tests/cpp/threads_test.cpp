// The plan and kernel caches under many threads. ThreadSanitizer is what makes these strict.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <functional>
#include <random>
#include <thread>

#include "cuda/runtime/disk_cache.hpp"
#include "problems.hpp"
#include "with_nvrtc.hpp"

namespace foveal {
namespace {

constexpr int kThreads = 8;

void on_each_thread(const std::function<void(int thread)>& work) {
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) threads.emplace_back(work, thread);
}

/// The mean of `keys` values of 3, through a plan for that length.
float mean_of_threes(int64_t keys) {
  AttentionProblem problem = problem_of(contiguous({1, 1, 1, 1}, DType::float32), keys);
  problem.cpu_threads = 1;
  const AttentionPlan plan(problem);
  std::vector<float> threes(keys, 3), workspace(plan.workspace_bytes() / sizeof(float) + 1);
  alignas(kMaxAlignmentBytes) float mean = 0;
  plan.run({threes.data(), threes.data(), threes.data(), &mean, nullptr, workspace.data()});
  return mean;
}

TEST(Threads, ShareMorePlansThanAreKept) {
  on_each_thread([](int thread) {
    for (int call = 0; call < 400; ++call)
      ASSERT_FLOAT_EQ(mean_of_threes(1 + (thread * 150 + call) % 1200), 3);
  });
}

TEST(Threads, ShareTheFilesOfTheKernelCache) {
  const cuda::DiskCache cache(std::filesystem::temp_directory_path() /
                              ("foveal-" + std::to_string(std::random_device()())));
  on_each_thread([&](int thread) {
    for (int call = 0; call < 50; ++call) {
      const std::string key = std::to_string((thread + call) % 3), content(50'000, key[0]);
      cache.store(key, content);
      ASSERT_EQ(cache.load(key), content);
    }
  });
  EXPECT_EQ(cache.usage().files, 3U);
  std::filesystem::remove_all(cache.folder());
}

TEST(Threads, AChildForkedWhileOthersPlanCanCall) {
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
  GTEST_SKIP() << "a sanitizer's own locks do not survive such a fork";
#endif
  const AttentionProblem problem = problem_of(contiguous({1, 1, 1, 1}), 1);
  ASSERT_FLOAT_EQ(mean_of_threes(5), 3);
  const std::jthread planner([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) static_cast<void>(AttentionPlan(problem));
  });
  for (int child = 0; child < 30; ++child) {
    if (fork() == 0) {
      alarm(20);
      _exit(std::abs(mean_of_threes(5) - 3) < 1e-5 ? 0 : 1);
    }
    int status = -1;
    wait(&status);
    ASSERT_EQ(status, 0);
  }
}

using GpuThreads = WithNvrtc;

TEST_F(GpuThreads, LoadEachProgramOnce) {
  const size_t before = stand_in::loaded_libraries();
  on_each_thread([](int thread) {
    const Device device{DeviceKind::cuda, 1 + thread % 2};  // They share their machine code.
    for (int64_t keys = 200; keys < 220; ++keys) {
      const AttentionPlan plan(
          problem_of(contiguous({1, 1, 200, 64}, DType::float16, device), keys));
      std::vector<uint16_t> input(220 * 64), output(200 * 64);
      plan.run({input.data(), input.data(), input.data(), output.data()});
    }
  });
  EXPECT_EQ(stand_in::loaded_libraries(), before + 1);
}

}  // namespace
}  // namespace foveal
