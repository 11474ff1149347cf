#include "cuda/ops/tiled_backward_config.hpp"

#include "core/features.hpp"
#include "core/problem.hpp"
#include "cuda/ops/general_backward.hpp"
#include "cuda/ops/launch_support.hpp"
#include "cuda/ops/preparation.hpp"
#include "cuda/ops/tiled_config.hpp"
#include "cuda/ops/tiled_support.hpp"

namespace foveal::cuda {
namespace {

/// It may still not fit, if the device has too little shared memory.
BackwardConfig with_stages(BackwardConfig config, const DeviceInfo& device) {
  const auto fits = [&] { return blocks_that_fit(device, config.shared_bytes()) > 0; };
  const auto deepen = [&](int& stages, int most) {
    stages = most;
    while (stages > 1 && !fits()) --stages;
  };
  if (config.call.on_hopper()) {
    // A deeper ring of Q and dO matters more than one of Q's codes, unless both are FP8.
    if (config.fp8_sums) config.code_stages = 2;
    deepen(config.stages, 4);
    if (config.with_codes()) deepen(config.code_stages, config.stages);
  } else {
    deepen(config.stages, 2);
    config.values_on_chip = fits();
    config.one_buffer = !fits() && !config.sums_values;
  }
  return config;
}

}  // namespace

/// Half the bytes of atomics gain 6% on an H100; wide heads have few to begin with. Each tile of
/// keys rounds the sum once: 256 of them err by 0.25%, and by 2.3% if all add the same.
bool takes_short_sums(const ForwardConfig& call, int64_t keys) {
  constexpr int kMaxKeys = 256 * kTileKeys;
  return call.int8_scores && call.tile_dim() <= 128 && keys <= kMaxKeys;
}

BackwardConfig backward_config_of(Family family, const BackwardProblem& problem,
                                  const DeviceInfo& device) {
  ForwardConfig call = features_of(problem.forward);
  call.family = family;
  call.int8_scores =
      config_of(family, problem.forward.precision, problem.forward, device).int8_scores;
  call.fp8_scores = call.scaled_inputs();
  // What makes no difference here must not make another program.
  call.sliding = call.sinks = call.whole_heads = false;
  for (TermConfig* term : {&call.mask, &call.bias}) {
    if (term->present()) term->layout = TermLayout::scattered;
  }
  constexpr int kMaxLastingRegisters = 160;
  const int lasting = (padded_value_dim(call.key_dim) + padded_value_dim(call.value_dim)) / 2 +
                      (call.int8_scores ? call.key_dim / 8 : 0);
  return with_stages({.call = call,
                      .output_gradient = problem.output_gradient.dtype,
                      .gradient = problem.query_gradient.dtype,
                      .packed = problem.forward.extras.query_offsets.has_value(),
                      .bias_gradient = problem.optional.bias && call.bias.present(),
                      .mask_gradient = problem.optional.mask && call.mask.present(),
                      .score_amax = problem.optional.score_amax.has_value(),
                      .deterministic = problem.deterministic,
                      .short_sums = takes_short_sums(call, problem.forward.key.tokens()),
                      .fp8_sums = call.on_hopper() && problem.optional.weight_scale,
                      .sums_values = lasting <= kMaxLastingRegisters},
                     device);
}

BackwardConfig values_config_of(const BackwardConfig& keys, const DeviceInfo& device) {
  return with_stages({.call = keys.call,
                      .output_gradient = keys.output_gradient,
                      .gradient = keys.gradient,
                      .packed = keys.packed,
                      .sums_keys = false},
                     device);
}

std::optional<PrepareConfig> preparation_of(const BackwardConfig& config) {
  auto preparation = preparation_of(config.call);
  if (preparation && config.short_sums) preparation->values = ValueWork::reach;
  return preparation;
}

Program program_of(const BackwardConfig& config, int sm) {
  std::string source = concat(
      std::boolalpha, "#include \"cuda/device/", name_of(config.call.family),
      "/backward.cuh\"\n"
      "using namespace foveal::cuda;\n"
      "constexpr BackwardConfig kConfig{.call = ",
      spelling_of(config.call), ", .output_gradient = ", spelling_of(config.output_gradient),
      ", .gradient = ", spelling_of(config.gradient), ", .packed = ", config.packed,
      ", .bias_gradient = ", config.bias_gradient, ", .mask_gradient = ", config.mask_gradient,
      ", .score_amax = ", config.score_amax, ", .deterministic = ", config.deterministic,
      ", .short_sums = ", config.short_sums, ", .fp8_sums = ", config.fp8_sums,
      ", .sums_keys = ", config.sums_keys, ", .sums_values = ", config.sums_values,
      ", .stages = ", config.stages, ", .code_stages = ", config.code_stages,
      ", .values_on_chip = ", config.values_on_chip, ", .one_buffer = ", config.one_buffer, "};\n",
      entry_point(
          "backward", "BackwardParams",
          config.call.on_hopper() ? "HopperBackward<kConfig>::run" : "mma::Backward<kConfig>::run",
          concat(config.threads(), ", 1")));
  if (config.sums_keys) {
    constexpr const char* kThreads = "kBackwardConsumerThreads";
    source += entry_point("start_slot", "SlotParams", "SlotStart<kConfig>::run", kThreads) +
              entry_point("finish_slot", "SlotParams", "finish_slot<kConfig>", kThreads) +
              entry_point("clear", "ClearParams", "clear", "kClearThreads");
  }
  return {source, target_of(config.call.family, sm), config.shared_bytes()};
}

std::vector<Program> programs_of(const BackwardConfig& config, const BackwardProblem& problem,
                                 const DeviceInfo& device) {
  const int sm = device.sm;
  std::vector<Program> programs = Survey::programs(problem.forward, sm);
  programs.push_back(program_of(config, sm));
  if (!config.sums_values) programs.push_back(program_of(values_config_of(config, device), sm));
  if (const auto preparation = preparation_of(config))
    programs.push_back(program_of(*preparation, sm));
  if (has_added_term(problem.forward))
    programs.push_back(GeneralBackwardLauncher::program(problem, sm));
  if (problem.optional.sinks) programs.push_back(SinkGradient::program(sm));
  return programs;
}

}  // namespace foveal::cuda
