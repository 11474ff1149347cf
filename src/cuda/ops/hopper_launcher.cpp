#include "cuda/ops/hopper_launcher.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/problem.hpp"
#include "cuda/ops/launch_support.hpp"
#include "cuda/runtime/device.hpp"

namespace foveal::cuda {
namespace {

constexpr const char* kTarget = "sm_90a";

Program program_of(const ForwardConfig& config) {
  return {concat(std::boolalpha,
                 "#include \"cuda/device/hopper/forward.cuh\"\n"
                 "using namespace foveal::cuda;\n"
                 "constexpr ForwardConfig kConfig{.element = ",
                 spelling_of(config.element), ", .key_dim = ", config.key_dim,
                 ", .value_dim = ", config.value_dim, ", .tile_dim = ", config.tile_dim,
                 ", .sliding = ", config.sliding, ", .int8_scores = ", config.int8_scores,
                 ", .fp8_values = ", config.fp8_values, ", .unbiased_sums = ", config.unbiased_sums,
                 ", .take_turns = ", config.take_turns, ", .stages = ", config.stages,
                 "};\n"
                 "extern \"C\" __global__ void __launch_bounds__(kForwardThreads, 1)\n"
                 "foveal_forward(const __grid_constant__ ForwardParams params) {"
                 " HopperForward<kConfig>::run(params); }\n"),
          kTarget};
}

PrepareConfig preparation_of(const ForwardConfig& config) {
  return {config.element, config.key_dim, config.value_dim, config.tile_dim, config.fp8_values};
}

/// Ends at `keys`, so that the copy engine reads no key that the mask hides from every query.
TensorMap map_of(const TensorDesc& tensor, const void* address, int keys) {
  const auto sizes = std::to_array<uint64_t>(
      {uint64_t(tensor.dim()), uint64_t(keys), uint64_t(tensor.heads()), uint64_t(tensor.batch())});
  const auto strides =
      std::to_array<uint64_t>({uint64_t(stride_bytes(tensor, 2)), uint64_t(stride_bytes(tensor, 1)),
                               uint64_t(stride_bytes(tensor, 0))});
  constexpr std::array<uint32_t, 4> kBox{kPanelRowBytes / 2, kTileKeys, 1, 1};
  constexpr std::array<uint32_t, 4> kSteps{1, 1, 1, 1};
  TensorMap map{};
  check(driver().cuTensorMapEncodeTiled(
            &map, TensorMapType::uint16, sizes.size(), const_cast<void*>(address), sizes.data(),
            strides.data(), kBox.data(), kSteps.data(), TensorMapInterleave::none,
            TensorMapSwizzle::bytes_128, TensorMapL2Promotion::bytes_128, TensorMapFill::zeros),
        "describing a tensor to the GPU's copy engine");
  return map;
}

ForwardParams params_of(const AttentionProblem& problem, const TileSchedule& schedule) {
  const double scale = scale_of(problem);
  const auto magnitude = static_cast<float>(std::abs(scale) * kLog2E);
  return {.query = view_of(problem.query),
          .output = view_of(problem.output),
          .mask = mask_of(problem),
          .schedule = schedule,
          .key_heads = Divisor(static_cast<int>(problem.key.heads())),
          .group_size = Divisor(static_cast<int>(problem.query.heads() / problem.key.heads())),
          .scale = static_cast<float>(scale),
          .scale_sign = scale == 0 ? 0 : static_cast<float>(std::copysign(1, scale)),
          .scale_log2 = std::max(magnitude, std::numeric_limits<float>::denorm_min())};
}

}  // namespace

std::vector<Program> programs_of(const ForwardConfig& config) {
  std::vector<Program> programs{program_of(config)};
  if (config.int8_scores) programs.push_back(program_of(preparation_of(config), kTarget));
  return programs;
}

HopperLauncher::HopperLauncher(const AttentionProblem& problem, const ForwardConfig& config,
                               const TileSchedule& schedule)
    : params_(params_of(problem, schedule)),
      config_(config),
      key_(problem.key),
      value_(problem.value),
      first_key_(whole_sequence(problem).first_key),
      forward_(program_of(config), "foveal_forward", key_.device.index, kForwardThreads,
               config.shared_bytes()) {
  if (config.int8_scores) preparation_.emplace(problem, preparation_of(config), kTarget);
}

size_t HopperLauncher::workspace_bytes() const {
  return preparation_ ? preparation_->workspace_bytes() : 0;
}

void HopperLauncher::run(const AttentionBuffers& given, void* stream) const {
  AttentionBuffers buffers = given;
  buffers.key = static_cast<const u8*>(given.key) + first_key_ * stride_bytes(key_, 2);
  buffers.value = static_cast<const u8*>(given.value) + first_key_ * stride_bytes(value_, 2);
  const ContextScope context(key_.device.index);
  ForwardParams params = params_;
  params.query = at_address(params.query, buffers.query);
  params.output = at_address(params.output, buffers.output);
  params.lse = buffers.lse;
  if (const int keys = params.mask.keys; keys > 0) {
    if (!config_.int8_scores) params.key_map = map_of(key_, buffers.key, keys);
    if (!config_.fp8_values) params.value_map = map_of(value_, buffers.value, keys);
  }
  if (preparation_) {
    const QuantizedOperands operands = preparation_->launch(buffers, stream);
    params.quantized_keys = operands.keys;
    params.quantized_values = operands.values;
  }
  forward_.launch(params.schedule.workers(), params, stream);
}

}  // namespace foveal::cuda
