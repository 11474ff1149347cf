#include "api/catalogue.hpp"

#include <algorithm>
#include <tuple>

#include "api/backward_planner.hpp"
#include "api/planner.hpp"
#include "cuda/ops/cache.hpp"
#include "cuda/ops/decode.hpp"
#include "cuda/ops/forward_tiles.hpp"
#include "cuda/ops/fp8.hpp"
#include "cuda/ops/general_backward.hpp"
#include "cuda/ops/general_forward.hpp"
#include "cuda/ops/merge.hpp"
#include "cuda/ops/quantizers.hpp"
#include "cuda/ops/tiled_layout.hpp"
#include "cuda/ops/tiled_samples.hpp"
#include "cuda/runtime/architectures.hpp"

namespace foveal::cuda {
namespace {

/// The problem, forced on each kernel of programs_for().
std::vector<AttentionProblem> on_each_kernel(const AttentionProblem& problem,
                                             const DeviceInfo& device) {
  if (dynamic_cast<const DecodeKernel*>(&choose_kernel(problem, device)) != nullptr)
    return {problem};
  std::vector<AttentionProblem> calls;
  std::vector<Precision> settled;
  if (device.sm != kHopperSm && !warps_multiply_fp8(device)) settled.push_back(Precision::fast);
  for (const auto& kernel : kernel_table()) {
    AttentionProblem call = problem;
    call.kernel = kernel->name();
    if (dynamic_cast<const DecodeKernel*>(kernel.get()) != nullptr ||
        std::ranges::count(settled, kernel->precision()) > 0 || !find_kernel(call, device))
      continue;
    calls.push_back(call);
    settled.push_back(kernel->precision());
  }
  return calls;
}

std::vector<Program> programs_of(const AttentionProblem& call, const DeviceInfo& device) {
  return dynamic_cast<const GpuKernel&>(choose_kernel(call, device)).programs(call, device);
}

std::vector<Program> programs_of(BackwardProblem problem, const DeviceInfo& device) {
  const BackwardKernel& kernel = choose_kernel(problem, device);
  const Statistics statistics = statistics_for(kernel, problem, device);
  problem.forward = statistics.source;
  auto programs = dynamic_cast<const GpuBackwardKernel&>(kernel).programs(problem, device);
  if (statistics.rerun) append(programs, programs_of(statistics.source, device));
  return programs;
}

}  // namespace

std::vector<Program> programs_for(const AttentionProblem& problem, const DeviceInfo& device) {
  std::vector<Program> programs;
  for (const AttentionProblem& call : on_each_kernel(problem, device))
    append(programs, programs_of(call, device));
  return programs;
}

std::vector<Program> programs_for(const BackwardProblem& problem, const DeviceInfo& device) {
  std::vector<Program> programs;
  BackwardProblem forced = problem;
  for (const AttentionProblem& call : on_each_kernel(problem.forward, device)) {
    forced.forward = call;
    append(programs, programs_of(forced, device));
  }
  return programs;
}

std::vector<Program> sample_programs(const DeviceInfo& device) {
  const int sm = device.sm;
  std::vector<Program> all = DecodeKernel::sample_programs(device);
  for (const AttentionProblem& call : forward_samples(device))
    append(all, programs_of(call, device));
  for (const BackwardProblem& problem : backward_samples(device))
    append(all, programs_of(problem, device));
  // These have no tiles to choose. What compiles for the oldest GPU and for Hopper does between.
  if (sm == kHopperSm || sm == kTuringSm) {
    append(all, GeneralForwardKernel::sample_programs(sm));
    append(all, GeneralBackwardKernel::sample_programs(sm));
    append(all, cache_programs(sm));
    append(all, {merge_program(sm), merge_backward_program(sm), SinkGradient::program(sm)});
    append(all, quantizer_programs(sm));
    append(all, fp8_programs(sm));
    append(all, TiledLayout::programs(sm));
  }
  const auto key = [](const Program& program) { return std::tie(program.source, program.target); };
  std::ranges::sort(all, {}, key);
  all.erase(std::ranges::unique(all, {}, key).begin(), all.end());
  return all;
}

}  // namespace foveal::cuda
