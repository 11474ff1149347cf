#include "cuda/ops/hopper_config.hpp"

#include <algorithm>

#include "core/cache_layout.hpp"
#include "core/problem.hpp"
#include "cuda/ops/cache_support.hpp"
#include "cuda/ops/launch_support.hpp"
#include "cuda/ops/preparation.hpp"

namespace foveal::cuda {
namespace {

/// Whether neighbouring keys lie side by side, in rows that start on a multiple of `bytes`.
bool has_aligned_rows(const TensorDesc& tensor, int bytes) {
  bool aligned = tensor.dim() > 1 && tensor.strides[3] == 1 && tensor.alignment_bytes >= bytes;
  for (size_t axis = 0; axis < 3; ++axis) aligned &= stride_bytes(tensor, axis) % bytes == 0;
  return aligned;
}

TermConfig term_of(const std::optional<TensorDesc>& tensor, int64_t block_keys) {
  if (!tensor || tensor->dtype == DType::boolean) return {};
  const bool paired = block_keys == 1 && tensor->dim() % 2 == 0 &&
                      has_aligned_rows(*tensor, 2 * size_of(tensor->dtype));
  return {paired ? TermLayout::paired : TermLayout::scattered, tensor->dtype};
}

/// Rows that are all the same come from the cache anyway, and wide heads leave no room.
void stage_a_term(ForwardConfig& config, const AttentionProblem& problem) {
  const auto gains = [&](const TermConfig& term, const std::optional<TensorDesc>& tensor) {
    return term.present() && size_of(term.dtype) == 2 && stride_bytes(*tensor, 2) != 0 &&
           has_aligned_rows(*tensor, 16) && config.tile_dim() <= 128;
  };
  if (gains(config.bias, problem.extras.bias)) {
    config.bias.layout = TermLayout::staged;
  } else if (gains(config.mask, problem.extras.mask) && problem.mask_block[0] == 1 &&
             problem.mask_block[1] == 1) {
    config.mask.layout = TermLayout::staged;
  }
}

int consumers_of(const ForwardConfig& config, const AttentionProblem& problem) {
  if (config.tile_dim() > 128 || config.with_terms() || (config.dropout && config.fp8_values) ||
      config.dequantizes())
    return 2;
  // A job that spans two rows of a block mask loads the tiles of both, for part of its consumers.
  const int64_t rows = config.mask_rows ? problem.mask_block[0] : 1;
  return rows % (2 * kWarpgroupQueries) == 0 && rows % (3 * kWarpgroupQueries) != 0 ? 2 : 3;
}

/// A second stage matters more than a shelf on the chip, and that more than further stages.
void divide_shared_memory(ForwardConfig& config) {
  constexpr int kMaxStages = 4;
  config.stages = 2;
  config.shelf_on_chip = config.shared_bytes() <= kSharedBytes;
  config.stages = kMaxStages;
  while (config.shared_bytes() > kSharedBytes) --config.stages;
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
    stage_a_term(config, problem);
  }
  return config;
}

ForwardConfig config_of(Precision kernel, const AttentionProblem& problem) {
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
  // FP8 attention promises its statistics no finer than E4M3's steps.
  const bool true_lse = problem.with_lse && !problem.lse_only_merged && !config.peaks;
  config.unbiased_sums = config.fp8_values && (true_lse || config.sinks || config.with_terms());
  config.consumers = consumers_of(config, problem);
  divide_shared_memory(config);
  return config;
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
                       config.cache};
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
  return concat("{", fields, "}");
}

Program program_of(const ForwardConfig& config) {
  return {concat("#include \"cuda/device/hopper/forward.cuh\"\n"
                 "using namespace foveal::cuda;\n"
                 "constexpr ForwardConfig kConfig",
                 spelling_of(config), ";\n",
                 entry_point("forward", "ForwardParams", "HopperForward<kConfig>::run",
                             concat(config.threads(), ", 1"))),
          concat("sm_", kHopperSm, "a")};
}

std::vector<Program> programs_of(Precision kernel, const AttentionProblem& problem) {
  const ForwardConfig config = config_of(kernel, problem);
  std::vector<Program> programs = Survey::programs(problem, kHopperSm);
  programs.push_back(program_of(config));
  if (const auto preparation = preparation_of(config))
    programs.push_back(program_of(*preparation, kHopperSm));
  if (config.widens() && !config.fp8_values)
    programs.push_back(widening_program(config.input, kHopperSm));
  return programs;
}

}  // namespace foveal::cuda
