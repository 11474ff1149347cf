// The fuzzer's calls, without the fuzzer. They abort on a fault, or a sanitizer does.
#include <gtest/gtest.h>

#include <random>

#include "problem_trial.hpp"

namespace foveal::fuzz {
namespace {

TEST(FuzzedCalls, EachGivesAResultOrAReason) {
  // How many trials it takes depends on the CPU, since some name its kernels.
  constexpr int kRuns = 150, kMostTrials = 10'000;
  std::mt19937 generator(1);  // NOLINT(*-random-generator-seed, cert-*)
  int ran = 0, trials = 0;
  for (; ran < kRuns && trials < kMostTrials; ++trials) {
    std::vector<uint8_t> bytes(generator() % 100);
    for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(generator());
    ran += try_problem(bytes) ? 1 : 0;
  }
  EXPECT_EQ(ran, kRuns);
  EXPECT_GT(trials, ran);
}

}  // namespace
}  // namespace foveal::fuzz
