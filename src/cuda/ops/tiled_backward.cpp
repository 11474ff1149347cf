#include "cuda/ops/tiled_backward.hpp"

#include <algorithm>

#include "core/problem.hpp"
#include "cuda/ops/launch_support.hpp"
#include "cuda/ops/tiled_backward_config.hpp"
#include "cuda/ops/tiled_backward_launcher.hpp"
#include "cuda/ops/tiled_config.hpp"
#include "cuda/ops/tiled_support.hpp"

namespace foveal::cuda {
namespace {

/// The tensor cores' short sums are too coarse for FP8 inputs whose gradient is not FP8 as well.
Refusal why_not_in_fp8(const BackwardProblem& problem) {
  const AttentionProblem& call = problem.forward;
  if (!is_float8(problem.output_gradient.dtype))
    return refuse("with FP8 inputs, needs an FP8 d_out");
  if (features_of(call).tile_dim() > kPanelRowBytes)
    return refuse("with FP8 inputs, needs head dims up to ", kPanelRowBytes);
  for (const auto& scale :
       {call.extras.query_scale, call.extras.key_scale, call.extras.value_scale}) {
    if (scale && element_count(*scale) != 1) return refuse("needs one scale for each FP8 input");
  }
  return std::nullopt;
}

Refusal why_not_types(const BackwardProblem& problem) {
  const DType input = problem.forward.query.dtype;
  if (input == DType::float32) return refuse("needs float16, bfloat16 or FP8 inputs");
  if (auto reason = why_not_head_dims(problem.forward)) return reason;
  return is_float8(input) ? why_not_in_fp8(problem) : std::nullopt;
}

/// The scores that share an element of a bias or a mask add to it in any order.
bool sums_into(const std::optional<TensorDesc>& gradient, const AttentionProblem& call) {
  std::array<int64_t, 4> scores = call.query.shape;
  scores[3] = call.key.tokens();
  return gradient && gradient->shape != scores;
}

}  // namespace

TiledBackwardKernel::TiledBackwardKernel(Family family)
    : GpuBackwardKernel(concat(name_of(family), "_backward")), family_(family) {}

Refusal TiledBackwardKernel::why_not(const BackwardProblem& problem,
                                     const DeviceInfo& device) const {
  const AttentionProblem& call = problem.forward;
  if (auto reason = why_not_on(device, family_, kAmpereSm)) return reason;
  if (auto reason = why_not_types(problem)) return reason;
  if (call.query.empty() || call.key.empty()) return refuse("needs at least one query and one key");
  for (const auto& [name, tensor] :
       {std::pair{"q", &call.query}, std::pair{"k", &call.key}, std::pair{"v", &call.value},
        std::pair{"out", &call.output}, std::pair{"d_out", &problem.output_gradient},
        std::pair{"dq", &problem.query_gradient}, std::pair{"dk", &problem.key_gradient},
        std::pair{"dv", &problem.value_gradient}}) {
    if (auto reason = why_unaligned(name, *tensor)) return reason;
  }
  if (problem.deterministic &&
      (sums_into(problem.optional.bias, call) || sums_into(problem.optional.mask, call))) {
    return refuse("cannot sum the gradient of a broadcast bias or mask in a fixed order");
  }
  if (auto reason = why_uncopyable({&call.query, &problem.output_gradient})) return reason;
  if (auto reason = why_no_room(problem, Precision::exact, device)) return reason;
  return why_too_large(call, kQueryTileElements / kMaxHeadDim);
}

Refusal TiledBackwardKernel::why_no_room(BackwardProblem problem, Precision forward,
                                         const DeviceInfo& device) const {
  problem.forward.precision = forward;
  const int bytes = backward_config_of(family_, problem, device).shared_bytes();
  if (blocks_that_fit(device, bytes) > 0) return std::nullopt;
  return refuse("needs ", bytes, " bytes of shared memory");
}

bool TiledBackwardKernel::repeats_int8_scores(const BackwardProblem& problem,
                                              const DeviceInfo& device) const {
  // The general kernel may have to step in for an added term.
  return !has_added_term(problem.forward) && !is_float8(problem.forward.query.dtype) &&
         !why_no_room(problem, Precision::balanced, device);
}

std::unique_ptr<BackwardLauncher> TiledBackwardKernel::prepare(const BackwardProblem& problem,
                                                               const DeviceInfo& device) const {
  compile_together(programs(problem, device));
  return std::make_unique<TiledBackwardLauncher>(
      problem, backward_config_of(family_, problem, device), device);
}

size_t TiledBackwardKernel::workspace_bound(const BackwardProblem& largest,
                                            const DeviceInfo& device) const {
  if (why_not_on(device, family_, kAmpereSm) || why_not_tuned(largest.forward)) return 0;
  return TiledBackwardLauncher::workspace_bound(largest,
                                                backward_config_of(family_, largest, device));
}

std::vector<Program> TiledBackwardKernel::programs(const BackwardProblem& problem,
                                                   const DeviceInfo& device) const {
  return programs_of(backward_config_of(family_, problem, device), problem, device);
}

}  // namespace foveal::cuda
