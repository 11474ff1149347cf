// The fuzzer's calls, without the fuzzer. They abort on a fault, or a sanitizer does.
#include <gtest/gtest.h>

#include <random>

#include "problem_trial.hpp"

namespace foveal::fuzz {
namespace {

TEST(FuzzedCalls, EachGivesAResultOrAReason) {
  constexpr int kTrials = 3000;
  std::mt19937 generator(1);  // NOLINT(*-random-generator-seed, cert-*)
  int ran = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::vector<uint8_t> bytes(generator() % 100);
    for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(generator());
    ran += try_problem(bytes) ? 1 : 0;
  }
  EXPECT_GT(ran, kTrials / 30);
  EXPECT_LT(ran, kTrials);
}

}  // namespace
}  // namespace foveal::fuzz
