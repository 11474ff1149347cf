// The AMX kernels on a stand-in for its instructions, against those of AVX-512.
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <random>

#include "common/elements.hpp"
#include "core/problem.hpp"
#include "cpu/processor.hpp"
#include "problems.hpp"

namespace foveal {

/// Takes the place of the library's.
const cpu::Processor& cpu::processor() {
  static const Processor kProcessor{"a stand-in", CpuIsa::amx, /*gains_from_bfloat16=*/true};
  return kProcessor;
}

namespace {

using Halves = std::vector<u16>;

Halves random_halves(const TensorDesc& tensor, unsigned seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal;
  Halves halves(element_count(tensor));
  for (u16& half : halves) half = encode_bfloat16(normal(generator));
  return halves;
}

/// Full of NaN, which any padding that a kernel leaves unwritten would spread.
std::vector<u32> workspace_of(size_t bytes) { return std::vector<u32>(bytes / 4 + 1, ~0U); }

/// The output, and the gradients of q, k and v.
std::array<Halves, 4> both_passes(AttentionProblem problem, const std::string& family) {
  problem.kernel = family + "_" + std::string(name_of(problem.precision));
  problem.with_lse = true;
  const Halves q = random_halves(problem.query, 1), k = random_halves(problem.key, 2),
               v = random_halves(problem.value, 3), given = random_halves(problem.output, 4);
  std::array results{given, q, k, v};
  std::vector<float> lse(element_count(lse_like(problem.query)));

  const AttentionPlan forward(problem);
  auto workspace = workspace_of(forward.workspace_bytes());
  const AttentionBuffers buffers{q.data(),          k.data(),   v.data(),
                                 results[0].data(), lse.data(), workspace.data()};
  forward.run(buffers);

  const BackwardPlan backward(backward_of(problem));
  EXPECT_EQ(backward.kernel(), family + "_backward");
  auto room = workspace_of(backward.workspace_bytes());
  backward.run({buffers,
                given.data(),
                results[1].data(),
                results[2].data(),
                results[3].data(),
                {},
                room.data()});
  return results;
}

using Shape = std::tuple<int64_t, int64_t, int64_t, bool>;

class Amx : public testing::TestWithParam<std::tuple<Precision, Shape>> {
  void SetUp() override {
    if (__builtin_cpu_supports("avx512bf16") == 0) GTEST_SKIP() << "needs AVX-512 with BF16";
  }
};

/// The stand-in adds in the order of the vector kernels.
TEST_P(Amx, GivesTheBitsOfAvx512) {
  const auto [precision, shape] = GetParam();
  const auto [queries, keys, dim, causal] = shape;
  AttentionProblem problem = problem_of(contiguous({1, 2, queries, dim}), keys, precision);
  problem.causal = causal;
  problem.diagonal.anchor = causal ? Anchor::bottom_right : Anchor::either;
  EXPECT_EQ(both_passes(problem, "cpu_amx"), both_passes(problem, "cpu_avx512"));
}

INSTANTIATE_TEST_SUITE_P(
    , Amx,
    testing::Combine(testing::Values(Precision::exact, Precision::balanced, Precision::fast),
                     testing::Values(Shape{1, 1, 1, false}, Shape{200, 333, 128, false},
                                     Shape{239, 275, 64, true}, Shape{45, 17, 40, true},
                                     Shape{70, 150, 200, false})),
    [](const auto& info) {
      return std::string(name_of(std::get<0>(info.param))) + std::to_string(info.index);
    });

TEST(AmxPlanner, QuantisesOnlyWhereThatIsFaster) {
  const auto chosen = [](DType dtype, int64_t tokens, Precision precision) {
    const auto problem = problem_of(contiguous({1, 2, tokens, 128}, dtype), tokens, precision);
    return explain(problem).chosen.value_or(KernelVerdict{}).kernel;
  };
  EXPECT_EQ(chosen(DType::bfloat16, 4096, Precision::fast), "cpu_amx_fast");
  EXPECT_EQ(chosen(DType::bfloat16, 4096, Precision::balanced), "cpu_amx_exact");
  EXPECT_EQ(chosen(DType::float32, 4096, Precision::balanced), "cpu_amx_balanced");
  EXPECT_EQ(chosen(DType::bfloat16, 1024, Precision::fast), "cpu_amx_exact");
  EXPECT_EQ(chosen(DType::bfloat16, 1, Precision::fast), "cpu_avx512_decode");
}

}  // namespace
}  // namespace foveal
