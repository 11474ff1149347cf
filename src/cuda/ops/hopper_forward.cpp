#include "cuda/ops/hopper_forward.hpp"

#include <algorithm>
#include <cmath>

#include "core/cache_layout.hpp"
#include "core/problem.hpp"
#include "core/staged_layout.hpp"
#include "cuda/ops/cache_support.hpp"
#include "cuda/ops/hopper_config.hpp"
#include "cuda/ops/hopper_cost.hpp"
#include "cuda/ops/hopper_launcher.hpp"
#include "cuda/ops/hopper_samples.hpp"
#include "cuda/ops/hopper_support.hpp"
#include "cuda/ops/launch_support.hpp"

namespace foveal::cuda {

HopperForwardKernel::HopperForwardKernel(Precision precision)
    : Kernel(concat("hopper_", name_of(precision)), DeviceKind::cuda, precision) {}

Refusal HopperForwardKernel::why_not(const AttentionProblem& problem,
                                     const DeviceInfo& device) const {
  if (device.sm != kHopperSm) return refuse("needs sm_90, but the device is sm_", device.sm);
  if (auto reason = why_not_tuned(problem)) return reason;
  const bool cached = needs_cache_loader(problem);
  for (const OperandField& field : kOperandFields) {
    if (problem.staged.*field.staged || (cached && field.operand != Operand::query)) continue;
    if (auto reason = why_unaligned(field.name, problem.*field.tensor)) return reason;
  }
  if (auto reason = cached ? why_unreadable(problem) : std::nullopt) return reason;
  if (auto reason = why_unaligned("out", problem.output)) return reason;
  if (problem.with_peaks && precision() != Precision::exact) {
    if (auto reason = why_unaligned("k", problem.key, kMaxAlignmentBytes)) return reason;
  }
  const auto dim = static_cast<int>(problem.key.dim());
  if (problem.staged.key && problem.value.dim() > tile_dim_of(dim, dim)) {
    return refuse("with a quantised k of head dim ", dim, ", needs v's to be at most ",
                  tile_dim_of(dim, dim));
  }
  return why_too_large(problem, 2 * kWarpgroupQueries);
}

Refusal HopperForwardKernel::why_slower(const AttentionProblem& problem,
                                        const DeviceInfo& device) const {
  const bool staged = problem.staged != StagedOperands{};
  if (precision() != Precision::exact && !staged && !problem.with_peaks) {
    if (problem.with_backward && has_added_term(problem))
      return refuse("with a bias or an additive mask, its backward pass would rerun hopper_exact");
    // Not only with_backward: an explicit backward call must find the same kernel either way.
    if (problem.with_lse && !problem.lse_only_merged && features_of(problem).tile_dim() == 64)
      return refuse("at head dims up to 64, a backward pass would lose more than this one gains");
  }
  const double own = hopper_microseconds(precision(), problem, device);
  for (const Precision stricter : {Precision::exact, Precision::balanced}) {
    if (stricter >= precision()) break;
    // With peaks, the backward pass takes its scores in FP8, and they should be these very ones.
    if ((staged || problem.with_peaks) && stricter == Precision::exact) continue;
    if (const double other = hopper_microseconds(stricter, problem, device); other <= own) {
      return refuse("would take about ", std::llround(own),
                    " us here with its quantising, where hopper_", name_of(stricter),
                    " takes about ", std::llround(other));
    }
  }
  return std::nullopt;
}

std::unique_ptr<Launcher> HopperForwardKernel::prepare(const AttentionProblem& problem,
                                                       const DeviceInfo& device) const {
  compile_together(programs_of(precision(), problem));
  return std::make_unique<HopperLauncher>(problem, config_of(precision(), problem), device);
}

std::vector<Program> HopperForwardKernel::programs() const {
  std::vector<Program> all;
  for (const AttentionProblem& problem : hopper_samples()) {
    std::ranges::move(programs_of(precision(), problem), std::back_inserter(all));
  }
  for (const AttentionProblem& problem : cache_samples(precision())) {
    std::ranges::move(programs_of(precision(), problem), std::back_inserter(all));
  }
  for (const AttentionProblem& problem : peak_samples(precision())) {
    std::ranges::move(programs_of(precision(), problem), std::back_inserter(all));
  }
  for (const AttentionProblem& problem : staged_hopper_samples(precision())) {
    std::ranges::move(programs_of(precision(), problem), std::back_inserter(all));
  }
  return all;
}

}  // namespace foveal::cuda
