// Kernel choice for GPUs that this machine need not have.
#include "api/planner.hpp"

#include <gtest/gtest.h>

#include <algorithm>

#include "api/backward_planner.hpp"
#include "api/catalogue.hpp"
#include "cuda/runtime/architectures.hpp"
#include "cuda/runtime/nvrtc.hpp"
#include "problems.hpp"

namespace foveal {
namespace {

using testing::IsSubstring;

constexpr Device kGpu{DeviceKind::cuda, 0};

/// One that foveal does not know is like a consumer card.
DeviceInfo gpu(int sm) {
  const bool known = std::ranges::count(cuda::known_architectures(), sm) > 0;
  DeviceInfo device = cuda::described_gpu(known ? sm : 120);
  device.sm = sm;
  return device;
}

AttentionProblem gpu_problem(std::array<int64_t, 4> shape, Precision precision) {
  return problem_of(contiguous(shape, DType::bfloat16, kGpu), shape[2], precision);
}

std::string chosen(const AttentionProblem& problem) {
  return choose_kernel(problem, gpu(90)).name();
}

std::string refusal(const AttentionProblem& problem, int sm = 90) {
  return message_of(ErrorCode::unsupported, [&] { (void)choose_kernel(problem, gpu(sm)); });
}

TEST(Planner, LongCallsRunTheLoosestKernelAllowed) {
  for (const Precision precision : {Precision::exact, Precision::balanced, Precision::fast}) {
    EXPECT_EQ(chosen(gpu_problem({1, 12, 32760, 128}, precision)),
              concat("hopper_", name_of(precision)));
  }
}

TEST(Planner, ShortCallsRunExactAndSayWhy) {
  const AttentionProblem problem = gpu_problem({16, 16, 1024, 128}, Precision::fast);
  EXPECT_EQ(chosen(problem), "hopper_exact");
  EXPECT_PRED_FORMAT2(IsSubstring, "with its quantising",
                      explain(problem, gpu(90)).others[1].reason);
}

TEST(Planner, FastAvoidsFp8WhereItWasMeasuredToLose) {
  const AttentionProblem flux = gpu_problem({1, 24, 4608, 128}, Precision::fast);
  AttentionProblem problem = flux;
  problem.extras.mask = contiguous({1, 1, 1, 4608}, DType::boolean, kGpu);
  EXPECT_EQ(chosen(problem), "hopper_fast");
  problem = flux;
  problem.extras.bias = contiguous({1, 24, 4608, 4608}, DType::bfloat16, kGpu);
  EXPECT_NE(chosen(problem), "hopper_fast");
  problem = flux;
  problem.dropout = 0.1;
  EXPECT_NE(chosen(problem), "hopper_fast");
}

TEST(Planner, AForcedKernelRunsEvenIfSlowerButNeverBreaksThePromise) {
  AttentionProblem problem = gpu_problem({1, 1, 8, 64}, Precision::fast);
  problem.kernel = "hopper_fast";
  EXPECT_EQ(chosen(problem), "hopper_fast");
  problem.precision = Precision::balanced;
  EXPECT_PRED_FORMAT2(IsSubstring, "too coarse", refusal(problem));
}

TEST(Planner, ARefusalGivesEachKernelsReasonAndAWayOut) {
  const std::string message = refusal(gpu_problem({2, 32, 4096, 128}, Precision::balanced), 70);
  for (const char* part : {"q [2, 32, 4096, 128] bfloat16 on cuda:0 (RTX 5090)",
                           "hopper_balanced: needs sm_90, but the device is sm_70",
                           "general_exact: needs sm_75 or newer", "scaled_dot_product_attention"}) {
    EXPECT_PRED_FORMAT2(IsSubstring, part, message);
  }
}

TEST(Planner, TheGeneralKernelRunsOnlyWhatTheTunedOnesRefuse) {
  for (const int64_t dim : {8, 40, 72, 80, 96, 128}) {
    AttentionProblem problem = gpu_problem({1, 8, 4096, dim}, Precision::exact);
    problem.window_left = 127;
    EXPECT_EQ(chosen(problem), "hopper_exact");
    EXPECT_EQ(choose_kernel(problem, gpu(80)).name(), "mma_exact");
  }
  for (const int64_t dim : {1, 36, 512}) {
    EXPECT_EQ(chosen(gpu_problem({1, 8, 4096, dim}, Precision::fast)), "general_exact");
  }
}

TEST(Planner, HopperNamesTheTensorThatItCannotRead) {
  AttentionProblem good = gpu_problem({1, 2, 64, 64}, Precision::exact);
  good.kernel = "hopper_exact";
  AttentionProblem problem = good;
  problem.key.alignment_bytes = 4;
  EXPECT_PRED_FORMAT2(IsSubstring, "k starts on a multiple of 4 bytes", refusal(problem));
  problem = good;
  problem.value.strides[2] = 65;
  EXPECT_PRED_FORMAT2(IsSubstring, "v's axis 2 steps by 130 bytes", refusal(problem));
  problem = good;
  problem.query.strides[0] = 1;  // Of an axis with one element, so it does not matter.
  EXPECT_EQ(chosen(problem), "hopper_exact");
}

TEST(Planner, HopperRefusesMoreBlocksThanItCanCount) {
  AttentionProblem problem = gpu_problem({1 << 20, 1 << 12, 1, 64}, Precision::exact);
  problem.kernel = "hopper_exact";
  EXPECT_PRED_FORMAT2(IsSubstring, "2^30 blocks", refusal(problem));
}

Statistics statistics_of(const BackwardProblem& problem) {
  return statistics_for(choose_kernel(problem, gpu(90)), problem, gpu(90));
}

TEST(BackwardPlanner, AnExactForwardPassIsNotRerun) {
  BackwardProblem problem = backward_of(gpu_problem({1, 12, 32760, 128}, Precision::exact));
  for (const char* kernel : {"hopper_backward", "general_backward"}) {
    problem.kernel = kernel;
    const Statistics statistics = statistics_of(problem);
    EXPECT_FALSE(statistics.rerun) << kernel;
    EXPECT_EQ(statistics.source, problem.forward) << kernel;
  }
}

TEST(BackwardPlanner, TheGeneralKernelRerunsABalancedForwardPassExactly) {
  BackwardProblem problem = backward_of(gpu_problem({1, 12, 32760, 128}, Precision::balanced));
  ASSERT_EQ(chosen(problem.forward), "hopper_balanced");
  problem.kernel = "general_backward";
  const Statistics statistics = statistics_of(problem);
  EXPECT_TRUE(statistics.rerun);
  EXPECT_EQ(statistics.source.precision, Precision::exact);
  EXPECT_EQ(chosen(statistics.source), "hopper_exact");
}

/// Every GPU but Hopper, and one that does not exist yet.
class CardTest : public testing::TestWithParam<int> {
 protected:
  template <class Problem>
  static std::string chosen(const Problem& problem) {
    return choose_kernel(problem, gpu(GetParam())).name();
  }

  /// Whether the setting is in a program of the kernel that runs.
  static bool compiles_with(const AttentionProblem& problem, const char* setting) {
    return std::ranges::any_of(cuda::programs_for(problem, gpu(GetParam())),
                               [&](const cuda::Program& program) {
                                 return program.source.find(setting) != std::string::npos;
                               });
  }

  static bool is_one_of(std::initializer_list<int> cards) {
    return std::ranges::count(cards, GetParam()) > 0;
  }
};

TEST_P(CardTest, LongCallsTakeFp8OnlyWhereWarpsMultiplyIt) {
  const std::array<int64_t, 4> wan{1, 12, 32760, 128};
  EXPECT_EQ(chosen(gpu_problem(wan, Precision::exact)), "mma_exact");
  EXPECT_EQ(chosen(gpu_problem(wan, Precision::balanced)), "mma_balanced");
  EXPECT_EQ(chosen(gpu_problem(wan, Precision::fast)),
            is_one_of({89, 120, 121, 130}) ? "mma_fast" : "mma_balanced");
}

TEST_P(CardTest, ShortCallsRunExactAndFewQueriesDecode) {
  EXPECT_EQ(chosen(gpu_problem({64, 16, 512, 64}, Precision::fast)), "mma_exact");
  AttentionProblem problem = gpu_problem({4, 8, 4096, 128}, Precision::fast);
  problem.query.shape[2] = problem.output.shape[2] = 16;
  EXPECT_EQ(chosen(problem), "mma_decode");
}

TEST_P(CardTest, OnlyConsumerCardsSumInFloat16AndNeverWhenExact) {
  AttentionProblem problem = gpu_problem({1, 12, 32760, 128}, Precision::exact);
  EXPECT_FALSE(compiles_with(problem, ".half_sums = true"));
  problem.precision = Precision::balanced;
  EXPECT_EQ(compiles_with(problem, ".half_sums = true"), is_one_of({75, 86, 89, 120, 121}));
}

TEST_P(CardTest, EveryHeadDimHasTilesThatFit) {
  const DeviceInfo device = gpu(GetParam());
  for (int64_t dim = 8; dim <= 256; dim += 8) {
    for (const Precision precision : {Precision::exact, Precision::balanced, Precision::fast}) {
      AttentionProblem problem = gpu_problem({1, 8, 4096, dim}, precision);
      problem.kernel = concat("mma_", name_of(precision));
      SCOPED_TRACE(concat(problem.kernel, " at head dim ", dim));
      EXPECT_EQ(chosen(problem), problem.kernel);
      const BackwardProblem backward = backward_of(problem);
      EXPECT_EQ(chosen(backward), device.sm == 75 ? "general_backward" : "mma_backward");
      std::vector<cuda::Program> programs = cuda::programs_for(problem, device);
      append(programs, cuda::programs_for(backward, device));
      for (const cuda::Program& program : programs)
        EXPECT_LE(program.shared_bytes, device.shared_memory_bytes);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Each, CardTest,
                         testing::Values(75, 80, 86, 87, 89, 100, 103, 120, 121, 130),
                         testing::PrintToStringParamName());

TEST(Targets, AGpuNewerThanTheCompilerGetsTheNewestPtxBeforeIt) {
  const std::array known{75, 80, 89, 90};
  EXPECT_EQ(cuda::target_among(known, "sm_90a"), "sm_90a");
  EXPECT_EQ(cuda::target_among(known, "sm_120"), "compute_90");
  EXPECT_EQ(cuda::target_among(known, "sm_87"), "compute_80");
}

}  // namespace
}  // namespace foveal
