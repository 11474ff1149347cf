// Kernel choice for GPUs that this machine need not have.
#include "core/planner.hpp"

#include <gtest/gtest.h>

#include "core/backward_planner.hpp"
#include "problems.hpp"

namespace foveal {
namespace {

using testing::IsSubstring;

constexpr Device kGpu{DeviceKind::cuda, 0};

DeviceInfo gpu(int sm) {
  return {.device = kGpu, .name = "a GPU", .sm = sm, .multiprocessors = 132, .l2_bytes = 50 << 20};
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

TEST(Planner, FewQueriesRunTheDecodeKernelFromAmpereOn) {
  AttentionProblem problem = gpu_problem({4, 8, 4096, 128}, Precision::fast);
  problem.query.shape[2] = problem.output.shape[2] = 16;
  for (const int sm : {80, 86, 89, 90, 120}) {
    DeviceInfo device = gpu(sm);
    device.shared_memory_bytes = 99 << 10;
    EXPECT_EQ(choose_kernel(problem, device).name(), "mma_decode") << sm;
  }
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
  for (const char* part : {"q [2, 32, 4096, 128] bfloat16 on cuda:0 (a GPU)",
                           "hopper_balanced: needs sm_90, but the device is sm_70",
                           "general_exact: needs sm_75 or newer", "scaled_dot_product_attention"}) {
    EXPECT_PRED_FORMAT2(IsSubstring, part, message);
  }
}

TEST(Planner, TheGeneralKernelRunsOnlyWhatHopperRefuses) {
  for (const int64_t dim : {8, 40, 72, 80, 96, 128}) {
    AttentionProblem problem = gpu_problem({1, 8, 4096, dim}, Precision::exact);
    problem.window_left = 127;
    EXPECT_EQ(chosen(problem), "hopper_exact");
    EXPECT_EQ(choose_kernel(problem, gpu(80)).name(), "general_exact");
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

}  // namespace
}  // namespace foveal
