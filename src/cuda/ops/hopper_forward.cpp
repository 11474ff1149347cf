#include "cuda/ops/hopper_forward.hpp"

#include <algorithm>
#include <cmath>

#include "core/features.hpp"
#include "core/problem.hpp"
#include "cuda/ops/hopper_cost.hpp"
#include "cuda/ops/hopper_launcher.hpp"
#include "cuda/ops/launch_support.hpp"

namespace foveal::cuda {
namespace {

constexpr int kMaxHeadDim = 128;
constexpr int kSharedBytes = 227 * 1024;  // The same on every sm_90.

/// What of a problem is compiled into its kernel.
struct Variant {
  DType element;
  int key_dim, value_dim;
  bool sliding = false;
  bool with_lse = false;
};

ForwardConfig config_of(Precision precision, const Variant& variant) {
  constexpr int kMaxStages = 4;
  const int tile_dim = std::max(variant.key_dim, variant.value_dim) <= 64 ? 64 : 128;
  ForwardConfig config{.element = variant.element,
                       .key_dim = variant.key_dim,
                       .value_dim = variant.value_dim,
                       .tile_dim = tile_dim,
                       .sliding = variant.sliding,
                       .int8_scores = precision != Precision::exact,
                       .fp8_values = precision == Precision::fast,
                       .unbiased_sums = precision == Precision::fast && variant.with_lse,
                       // On an H100 turns gain `exact` 10% and `balanced` at head dim 128 8%.
                       .take_turns = precision == Precision::exact ||
                                     (precision == Precision::balanced && tile_dim == 128),
                       .stages = kMaxStages};
  while (config.shared_bytes() > kSharedBytes) --config.stages;
  return config;
}

Refusal why_too_large(const AttentionProblem& problem) {
  constexpr int64_t kMaxBlocks = int64_t{1} << 30;
  const int64_t query_blocks = problem.query.batch() * problem.query.heads() *
                               ceil_div<int64_t>(problem.query.tokens(), kBlockQueries);
  if (std::max(query_blocks, Preparation::blocks(problem, true)) > kMaxBlocks) {
    return refuse("the call has more than 2^30 blocks of work; split the batch");
  }
  constexpr int64_t kMaxStrideBytes = int64_t{1} << 40;  // The copy engine's limit.
  for (size_t axis = 0; axis < 3; ++axis) {
    if (std::max(stride_bytes(problem.key, axis), stride_bytes(problem.value, axis)) >=
        kMaxStrideBytes) {
      return refuse("k or v has a stride of 2^40 bytes or more; pass a contiguous copy");
    }
  }
  return std::nullopt;
}

}  // namespace

HopperForwardKernel::HopperForwardKernel(Precision precision)
    : Kernel(concat("hopper_", name_of(precision)), DeviceKind::cuda, precision) {}

Refusal HopperForwardKernel::why_not(const AttentionProblem& problem,
                                     const DeviceInfo& device) const {
  if (device.sm != 90) return refuse("needs sm_90, but the device is sm_", device.sm);
  if (const auto feature = first_feature(problem)) return refuse("has no support for ", *feature);
  if (problem.query.dtype == DType::float32) {
    return refuse("needs float16 or bfloat16, but the tensors are float32");
  }
  for (const int64_t dim : {problem.query.dim(), problem.value.dim()}) {
    if (dim % 8 != 0 || dim > kMaxHeadDim) {
      return refuse("needs head dims that are multiples of 8 up to ", kMaxHeadDim, ", not ", dim);
    }
  }
  for (const auto& [name, tensor] :
       {std::pair{"q", &problem.query}, std::pair{"k", &problem.key},
        std::pair{"v", &problem.value}, std::pair{"out", &problem.output}}) {
    if (auto reason = why_unaligned(name, *tensor)) return reason;
  }
  return why_too_large(problem);
}

Refusal HopperForwardKernel::why_slower(const AttentionProblem& problem,
                                        const DeviceInfo& device) const {
  const double own = hopper_microseconds(precision(), problem, device);
  for (const Precision stricter : {Precision::exact, Precision::balanced}) {
    if (stricter >= precision()) break;
    if (const double other = hopper_microseconds(stricter, problem, device); other <= own) {
      return refuse("would take about ", std::llround(own),
                    " us here with its quantising, where hopper_", name_of(stricter),
                    " takes about ", std::llround(other));
    }
  }
  return std::nullopt;
}

TileSchedule HopperForwardKernel::schedule_of(const AttentionProblem& problem,
                                              const DeviceInfo& device) {
  const int64_t heads = problem.query.batch() * problem.query.heads();
  int64_t group_heads = 1;
  if (const Mask mask = mask_of(problem); mask.key_end(0) < mask.keys && !mask.slides()) {
    // Larger groups even out better. The L2 cache has two halves, and each may hold a copy.
    const int64_t head_bytes = std::max<int64_t>(
        1, 2 * problem.key.tokens() * problem.key.dim() * size_of(problem.key.dtype));
    const int64_t key_heads = std::max<int64_t>(1, int64_t(device.l2_bytes / 2) / head_bytes);
    group_heads = std::min(heads, key_heads * (problem.query.heads() / problem.key.heads()));
  }
  return {static_cast<int>(heads),
          static_cast<int>(problem.query.tokens()),
          kConsumers,
          kWarpgroupQueries,
          static_cast<int>(group_heads),
          device.multiprocessors};
}

std::unique_ptr<Launcher> HopperForwardKernel::prepare(const AttentionProblem& problem,
                                                       const DeviceInfo& device) const {
  // With no keys there is nothing to quantise, and every precision writes the same zeros.
  const Precision arithmetic = mask_of(problem).keys == 0 ? Precision::exact : precision();
  const ForwardConfig config =
      config_of(arithmetic, {.element = problem.query.dtype,
                             .key_dim = static_cast<int>(problem.query.dim()),
                             .value_dim = static_cast<int>(problem.value.dim()),
                             .sliding = mask_of(problem).slides(),
                             .with_lse = problem.with_lse});
  compile_together(programs_of(config));
  return std::make_unique<HopperLauncher>(problem, config, schedule_of(problem, device));
}

std::vector<Program> HopperForwardKernel::programs() const {
  std::vector<Variant> variants{
      {DType::float16, 40, 40}, {DType::bfloat16, 96, 96}, {DType::bfloat16, 128, 128, true}};
  for (const DType element : {DType::float16, DType::bfloat16}) {
    for (const int dim : {64, 128}) {
      for (const bool with_lse : {false, true})
        variants.push_back({element, dim, dim, false, with_lse});
    }
  }
  std::vector<Program> all;
  for (const Variant& variant : variants) {
    std::ranges::move(programs_of(config_of(precision(), variant)), std::back_inserter(all));
  }
  return all;
}

}  // namespace foveal::cuda
