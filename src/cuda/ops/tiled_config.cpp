#include "cuda/ops/tiled_config.hpp"

#include <algorithm>

#include "core/cache_layout.hpp"
#include "core/problem.hpp"
#include "cuda/ops/cache_support.hpp"
#include "cuda/ops/forward_tiles.hpp"
#include "cuda/ops/launch_support.hpp"
#include "cuda/ops/preparation.hpp"
#include "cuda/ops/tiled_support.hpp"

namespace foveal::cuda {
namespace {

TermConfig term_of(const std::optional<TensorDesc>& tensor, int64_t block_keys) {
  if (!tensor || tensor->dtype == DType::boolean) return {};
  const bool paired = block_keys == 1 && tensor->dim() % 2 == 0 &&
                      has_aligned_rows(*tensor, 2 * size_of(tensor->dtype));
  return {paired ? TermLayout::paired : TermLayout::scattered, tensor->dtype};
}

std::string term_spelling(const TermConfig& term) {
  return concat("{TermLayout(", static_cast<int>(term.layout), "), ", spelling_of(term.dtype), "}");
}

}  // namespace

ForwardConfig features_of(const AttentionProblem& problem) {
  const SequenceBounds bounds = SequenceBounds::of(problem, kWarpgroupQueries);
  ForwardConfig config{
      .input = problem.query.dtype,
      .output = problem.output.dtype,
      .key_dim = static_cast<int>(problem.query.dim()),
      .value_dim = static_cast<int>(channels_of(problem.value)),
      .sliding = bounds.ragged ? problem.window_left.has_value() : mask_of(problem).slides(),
      .ragged = bounds.ragged,
      .with_seen = bounds.with_seen,
      .alibi = problem.extras.alibi_slopes.has_value(),
      .softcap = problem.softcap.has_value(),
      .sinks = problem.extras.sinks.has_value(),
      .dropout = problem.dropout > 0,
      .peaks = problem.with_peaks,
      .whole_heads = problem.whole_heads};
  if (needs_cache_loader(problem)) config.cache = cache_config_of(problem);
  if (bounds.with_seen) {
    config.mask_rows = has_mask_rows(problem);
    config.mask = term_of(problem.extras.mask, problem.mask_block[1]);
    config.bias = term_of(problem.extras.bias, 1);
    config.early_bias = config.bias.present() && problem.bias_before_scale;
  }
  return config;
}

ForwardConfig config_of(Family family, Precision kernel, const AttentionProblem& problem,
                        const DeviceInfo& device) {
  ForwardConfig config = features_of(problem);
  config.staged_query = problem.staged.query.has_value();
  config.int8_scores = config.staged_query;
  // With no keys there is nothing to quantise, and every precision writes the same zeros.
  if (SequenceBounds::of(problem, kWarpgroupQueries).most[kTiles] > 0) {
    config.staged_keys = problem.staged.key.has_value();
    config.staged_values = problem.staged.value.has_value();
    config.int8_scores = kernel != Precision::exact && !config.peaks;
    config.fp8_scores = kernel != Precision::exact && config.peaks;
    config.fp8_values = kernel == Precision::fast;
  }
  return family == Family::hopper ? with_hopper_tiles(config, problem, device)
                                  : with_mma_tiles(config, device);
}

std::optional<PrepareConfig> preparation_of(const ForwardConfig& config) {
  const bool keys = config.int8_scores && !config.staged_keys;
  const bool values = config.fp8_values && !config.staged_values;
  if (!keys && !values) return std::nullopt;
  return PrepareConfig{config.input,
                       config.key_dim,
                       config.value_dim,
                       keys,
                       values ? ValueWork::quantize : ValueWork::none,
                       config.ragged,
                       config.with_seen,
                       /*staged=*/false,
                       config.cache.present ? config.cache : CacheConfig{},
                       values && config.half_sums ? kHalfSumsLargestCode : int(kE4m3Max)};
}

std::string spelling_of(const ForwardConfig& config) {
  std::string fields;
  const auto field = [&](const char* name, const auto& value) {
    fields += concat(std::boolalpha, fields.empty() ? "." : ", .", name, " = ", value);
  };
  field("input", spelling_of(config.input));
  field("output", spelling_of(config.output));
  field("key_dim", config.key_dim);
  field("value_dim", config.value_dim);
  field("sliding", config.sliding);
  field("ragged", config.ragged);
  field("with_seen", config.with_seen);
  field("mask_rows", config.mask_rows);
  field("mask", term_spelling(config.mask));
  field("bias", term_spelling(config.bias));
  field("early_bias", config.early_bias);
  field("alibi", config.alibi);
  field("softcap", config.softcap);
  field("sinks", config.sinks);
  field("dropout", config.dropout);
  field("peaks", config.peaks);
  field("whole_heads", config.whole_heads);
  field("cache", spelling_of(config.cache));
  field("staged_query", config.staged_query);
  field("staged_keys", config.staged_keys);
  field("staged_values", config.staged_values);
  field("int8_scores", config.int8_scores);
  field("fp8_scores", config.fp8_scores);
  field("fp8_values", config.fp8_values);
  field("unbiased_sums", config.unbiased_sums);
  field("consumers", config.consumers);
  field("stages", config.stages);
  field("shelf_on_chip", config.shelf_on_chip);
  if (!config.on_hopper()) {
    field("family", "Family::mma");
    field("step_keys", config.step_keys);
    field("strips", config.strips);
    field("one_buffer", config.one_buffer);
    field("half_scores", config.half_scores);
    field("half_values", config.half_values);
    field("half_sums", config.half_sums);
  }
  return concat("{", fields, "}");
}

Program program_of(const ForwardConfig& config, int sm) {
  return {concat("#include \"cuda/device/", name_of(config.family),
                 "/forward.cuh\"\n"
                 "using namespace foveal::cuda;\n"
                 "constexpr ForwardConfig kConfig",
                 spelling_of(config), ";\n",
                 entry_point("forward", "ForwardParams",
                             config.on_hopper() ? "HopperForward<kConfig>::run"
                                                : "mma::Forward<kConfig>::run",
                             concat(config.threads(), ", 1"))),
          target_of(config.family, sm), config.shared_bytes()};
}

std::vector<Program> programs_of(const ForwardConfig& config, const AttentionProblem& problem,
                                 int sm) {
  std::vector<Program> programs = Survey::programs(problem, sm);
  programs.push_back(program_of(config, sm));
  if (const auto preparation = preparation_of(config))
    programs.push_back(program_of(*preparation, sm));
  if (config.widens() && !config.fp8_values) programs.push_back(widening_program(config.input, sm));
  return programs;
}

}  // namespace foveal::cuda
