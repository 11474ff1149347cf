#include "cuda/ops/tiled_forward.hpp"

#include <algorithm>
#include <cmath>

#include "core/cache_layout.hpp"
#include "core/features.hpp"
#include "core/problem.hpp"
#include "core/staged_layout.hpp"
#include "cuda/ops/cache_support.hpp"
#include "cuda/ops/forward_tiles.hpp"
#include "cuda/ops/hopper_cost.hpp"
#include "cuda/ops/launch_support.hpp"
#include "cuda/ops/tiled_config.hpp"
#include "cuda/ops/tiled_launcher.hpp"
#include "cuda/ops/tiled_layout.hpp"
#include "cuda/ops/tiled_support.hpp"

namespace foveal::cuda {

namespace {

Refusal why_slower_on_hopper(Precision kernel, const AttentionProblem& problem,
                             const DeviceInfo& device) {
  const bool staged = problem.staged != StagedOperands{};
  const double own = hopper_microseconds(kernel, problem, device);
  for (const Precision stricter : {Precision::exact, Precision::balanced}) {
    if (stricter >= kernel) break;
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

/// The cards differ too much for a model of their time, and these limits are estimates. Quantising
/// moves 5 bytes for each element of K, and saves a quarter of the products, on cards that take
/// about 150 of those in the time of a byte.
Refusal why_slower_by_warps(Precision kernel, const AttentionProblem& problem,
                            const DeviceInfo& device) {
  constexpr double kLeastReaders = 1024;
  constexpr double kLeastProducts = 4e9;  // To pay for two more launches.
  if (device.sm == kHopperSm) return refuse("Hopper's own kernels are faster");
  if (kernel == Precision::fast && !warps_multiply_fp8(device))
    return refuse("would have to widen its FP8 on sm_", device.sm);
  if (kernel == Precision::exact || problem.staged != StagedOperands{}) return std::nullopt;
  if (problem.with_backward && device.sm < kAmpereSm)
    return refuse("on sm_", device.sm, ", its backward pass would rerun mma_exact");
  const Mask mask = typical_mask(problem);
  const double pairs = visible_pairs(mask) * static_cast<double>(problem.query.heads());
  if (pairs < kLeastReaders * mask.keys * static_cast<double>(problem.key.heads()) ||
      pairs * static_cast<double>(4 * sequence_count(problem) * problem.query.dim()) <
          kLeastProducts)
    return refuse("the call is too short to pay for its quantising");
  return std::nullopt;
}

}  // namespace

TiledForwardKernel::TiledForwardKernel(Family family, Precision precision)
    : GpuKernel(concat(name_of(family), "_", name_of(precision)), precision), family_(family) {}

Refusal TiledForwardKernel::why_not(const AttentionProblem& problem,
                                    const DeviceInfo& device) const {
  if (auto reason = why_not_on(device, family_, kTuringSm)) return reason;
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
  if (family_ == Family::hopper) return why_too_large(problem, 2 * kWarpgroupQueries);
  const ForwardConfig config = config_of(family_, precision(), problem, device);
  if (blocks_that_fit(device, config.shared_bytes()) == 0)
    return refuse("needs ", config.shared_bytes(), " bytes of shared memory");
  return why_too_large(problem, config.block_queries());
}

Refusal TiledForwardKernel::why_slower(const AttentionProblem& problem,
                                       const DeviceInfo& device) const {
  const bool staged = problem.staged != StagedOperands{};
  if (precision() != Precision::exact && !staged && !problem.with_peaks) {
    if (problem.with_backward && has_added_term(problem))
      return refuse("with a bias or an additive mask, its backward pass would rerun ",
                    name_of(family_), "_exact");
    // Not only with_backward: an explicit backward call must find the same kernel either way.
    if (family_ == Family::hopper && problem.with_lse && !problem.lse_only_merged &&
        features_of(problem).tile_dim() == 64)
      return refuse("at head dims up to 64, a backward pass would lose more than this one gains");
  }
  return (family_ == Family::hopper ? why_slower_on_hopper : why_slower_by_warps)(precision(),
                                                                                  problem, device);
}

std::string TiledForwardKernel::staged_layout() const { return TiledLayout::kName; }

std::unique_ptr<Launcher> TiledForwardKernel::prepare(const AttentionProblem& problem,
                                                      const DeviceInfo& device) const {
  compile_together(programs(problem, device));
  return std::make_unique<TiledLauncher>(problem, config_of(family_, precision(), problem, device),
                                         device);
}

size_t TiledForwardKernel::workspace_bound(const AttentionProblem& largest,
                                           const DeviceInfo& device) const {
  if (why_not_on(device, family_, kTuringSm) || why_not_tuned(largest)) return 0;
  return TiledLauncher::workspace_bound(largest, config_of(family_, precision(), largest, device),
                                        device);
}

std::vector<Program> TiledForwardKernel::programs(const AttentionProblem& problem,
                                                  const DeviceInfo& device) const {
  return programs_of(config_of(family_, precision(), problem, device), problem, device.sm);
}

}  // namespace foveal::cuda
