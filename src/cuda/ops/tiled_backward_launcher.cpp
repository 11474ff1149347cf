#include "cuda/ops/tiled_backward_launcher.hpp"

#include <algorithm>

#include "core/features.hpp"
#include "core/problem.hpp"
#include "cuda/ops/launch_support.hpp"
#include "cuda/ops/tiled_backward_config.hpp"
#include "cuda/ops/tiled_support.hpp"
#include "cuda/runtime/device.hpp"

namespace foveal::cuda {
namespace {

Function loop_of(const BackwardConfig& config, const DeviceInfo& device) {
  return Function(program_of(config, device.sm), "foveal_backward", device.device.index,
                  config.threads(), config.shared_bytes());
}

InputScales input_scales_of(const AttentionProblem& call, const BackwardBuffers& buffers) {
  const ScoreTerms terms = score_terms_of(call, buffers.forward.extras);
  return {terms.query_scale, terms.key_scale, terms.value_scale, buffers.optional.weight_scale,
          buffers.optional.score_scale};
}

bool is_triangular(const AttentionProblem& call) { return call.causal && !call.window_left; }

/// Where a head's tiles differ in cost, enough heads run side by side for the last round to be
/// short.
int cached_heads_of(const AttentionProblem& call, const DeviceInfo& device) {
  if (!is_triangular(call)) return 1;
  const int tiles = std::max(1, ceil_div(typical_mask(call).keys, kTileKeys));
  return clamped(2 * device.multiprocessors / tiles, 1, static_cast<int>(call.key.heads()));
}

}  // namespace

TiledBackwardLauncher::Room::Room(const BackwardProblem& problem, const BackwardConfig& config,
                                  const SequenceBounds& bounds)
    : slots(problem.forward.query.heads() * bounds.most[kBlocks]),
      survey(problem.forward, bounds, layout),
      row_terms(layout.reserve_for<float>(slots * config.row_terms() * config.tile_queries())),
      query_sums(layout.reserve_for<u8>(slots * config.sum_bytes())) {
  if (const auto prepared = preparation_of(config))
    preparation.emplace(problem.forward, *prepared, bounds, layout);
  if (config.with_codes()) query_codes = layout.reserve_for<u8>(slots * config.code_bytes());
  if (config.call.fp8_scores) copied_queries = layout.reserve_for<u8>(slots * config.copy_bytes());
  if (config.short_sums) sum_factors = layout.reserve_for<float>(slots * config.tile_queries());
  if (config.copies_gradient())
    copied_gradients = layout.reserve_for<u8>(slots * config.copy_bytes());
  if (problem.deterministic)
    turns = layout.reserve_for<u32>(slots * (kBackwardConsumerThreads / 32) + 1);
  if (problem.optional.sinks)
    plain_row_terms = layout.reserve_for<float>(element_count(lse_like(problem.forward.query)));
  if (has_added_term(problem.forward)) {
    coarse = layout.reserve_for<u32>(1);
    fallback = layout.reserve_for<u8>(GeneralBackwardLauncher::Room(problem).layout.bytes());
  }
}

TiledBackwardLauncher::TiledBackwardLauncher(const BackwardProblem& problem,
                                             const BackwardConfig& config, const DeviceInfo& device)
    : problem_(problem),
      config_(config),
      bounds_(SequenceBounds::of(problem.forward, config_.tile_queries())),
      cached_heads_(cached_heads_of(problem.forward, device)),
      room_(problem, config_, bounds_),
      survey_(problem.forward, config_.tile_queries(), device.multiprocessors, room_.survey),
      clear_(program_of(config_, device.sm), "foveal_clear", device.device.index, kClearThreads),
      start_(program_of(config_, device.sm), "foveal_start_slot", device.device.index,
             kBackwardConsumerThreads),
      loops_{loop_of(config_, device)},
      finish_(program_of(config_, device.sm), "foveal_finish_slot", device.device.index,
              kBackwardConsumerThreads) {
  if (!config_.sums_values) loops_.push_back(loop_of(values_config_of(config_, device), device));
  if (const auto preparation = preparation_of(config_); preparation && room_.preparation)
    preparation_.emplace(problem.forward, *preparation, bounds_, *room_.preparation);
  if (problem.optional.sinks) sink_gradient_.emplace(problem);
  if (has_added_term(problem.forward)) fallback_.emplace(problem, device);
}

size_t TiledBackwardLauncher::workspace_bound(const BackwardProblem& largest,
                                              const BackwardConfig& config) {
  const SequenceBounds bounds = SequenceBounds::up_to(largest.forward, config.tile_queries());
  BackwardConfig for_few_keys = config;
  for_few_keys.short_sums = takes_short_sums(config.call, /*keys=*/1);
  return std::max(Room(largest, config, bounds).layout.bytes(),
                  Room(largest, for_few_keys, bounds).layout.bytes());
}

void TiledBackwardLauncher::clear(const TensorDesc& tensor, void* address,
                                  LaunchQueue& queue) const {
  const bool words = why_unaligned("", tensor).has_value() || tensor.dim() % 8 != 0;
  const auto row_chunks = static_cast<int>(tensor.dim() * size_of(tensor.dtype) / (words ? 4 : 16));
  const i64 chunks = tensor.batch() * tensor.heads() * tensor.tokens() * row_chunks;
  clear_.launch(static_cast<unsigned>(std::min<i64>(ceil_div<i64>(chunks, kClearThreads), 1 << 16)),
                ClearParams{at_address(view_of(tensor), address), static_cast<int>(tensor.tokens()),
                            row_chunks, words, chunks},
                queue);
}

void TiledBackwardLauncher::sum_over_keys(const BackwardBuffers& buffers, const Findings& findings,
                                          const QuantizedKeys& keys, const SlotArrays& slots,
                                          LaunchQueue& queue) const {
  const AttentionProblem& call = problem_.forward;
  const AttentionBuffers& given = buffers.forward;
  const auto queries = static_cast<int>(call.query.tokens());
  const ScoreScale scale = ScoreScale::of(static_cast<float>(scale_of(call)));
  const auto map = [&](const TensorDesc& tensor, const void* address, int tokens, int box_tokens) {
    return config_.call.on_hopper() && tensor.dtype == config_.element()
               ? encode_map(tensor, address, tokens, box_tokens)
               : TensorMap{};
  };
  const BackwardParams params{
      .query_map = map(call.query, given.query, queries, config_.tile_queries()),
      .key_map = map(call.key, given.key, bounds_.end_key, kTileKeys),
      .value_map = map(call.value, given.value, bounds_.end_key, kTileKeys),
      .output_gradient_map =
          map(problem_.output_gradient, buffers.output_gradient, queries, config_.tile_queries()),
      .quantized_keys = keys,
      .table = findings.table,
      .seen = findings.seen,
      .summary = findings.summary,
      .slots = slots,
      .key_gradient = at_address(view_of(problem_.key_gradient), buffers.key_gradient),
      .value_gradient = at_address(view_of(problem_.value_gradient), buffers.value_gradient),
      .bias_gradient = view_if_any(problem_.optional.bias, buffers.optional.bias),
      .mask_gradient = view_if_any(problem_.optional.mask, buffers.optional.mask),
      .terms = score_terms_of(call, given.extras),
      .dropout = dropout_of(call, given.extras),
      .cap = softcap_of(call),
      .heads = Divisor(static_cast<int>(call.query.heads())),
      .group_size = Divisor(static_cast<int>(call.query.heads() / call.key.heads())),
      .keys = static_cast<int>(call.key.tokens()),
      .cached_heads = cached_heads_,
      .triangular = is_triangular(call),
      .scale_log2 = scale.sign * scale.log2,
      .score_amax = buffers.optional.score_amax,
      .key = at_address(view_of(call.key), given.key),
      .value = at_address(view_of(call.value), given.value),
      .input_scales = input_scales_of(call, buffers),
      .coarse = fallback_ ? room_.coarse.in(buffers.workspace) : nullptr,
      .query = at_address(view_of(call.query), given.query),
      .output_gradient = at_address(view_of(problem_.output_gradient), buffers.output_gradient)};
  for (const Function& loop : loops_)
    loop.launch(static_cast<unsigned>(call.key.heads() * bounds_.most[kTiles]), params, queue);
}

void TiledBackwardLauncher::run(const BackwardBuffers& buffers, void* stream) const {
  const AttentionProblem& call = problem_.forward;
  const ContextScope context(call.query.device.index);
  LaunchQueue queue{stream};
  AttentionBuffers surveyed = buffers.forward;
  surveyed.workspace = buffers.workspace;
  const Findings findings = survey_.launch(call, surveyed, queue);
  const QuantizedOperands quantized =
      preparation_ ? preparation_->launch(surveyed, findings, queue) : QuantizedOperands{};

  if (bounds_.ragged || mask_of(call).keys < call.key.tokens()) {  // Some keys may be in no tile.
    clear(problem_.key_gradient, buffers.key_gradient, queue);
    clear(problem_.value_gradient, buffers.value_gradient, queue);
  }
  if (problem_.optional.bias) clear(*problem_.optional.bias, buffers.optional.bias, queue);
  if (problem_.optional.mask) clear(*problem_.optional.mask, buffers.optional.mask, queue);

  u32* coarse = fallback_ ? room_.coarse.in(buffers.workspace) : nullptr;
  if (fallback_) clear({.dtype = DType::float32, .shape = {1, 1, 1, 1}}, coarse, queue);

  const SlotParams params{
      .table = findings.table,
      .slots = {room_.row_terms.in(buffers.workspace), room_.query_codes.in(buffers.workspace),
                room_.copied_gradients.in(buffers.workspace),
                room_.query_sums.in(buffers.workspace), room_.sum_factors.in(buffers.workspace),
                room_.turns.in(buffers.workspace), room_.slots,
                room_.copied_queries.in(buffers.workspace)},
      .query = at_address(view_of(call.query), buffers.forward.query),
      .output = at_address(view_of(call.output), buffers.forward.output),
      .output_gradient = at_address(view_of(problem_.output_gradient), buffers.output_gradient),
      .query_gradient = at_address(view_of(problem_.query_gradient), buffers.query_gradient),
      .key_means = quantized.keys.means,
      .reaches = quantized.reaches,
      .dropout_gain = dropout_of(call, buffers.forward.extras).gain,
      .group_size = Divisor(static_cast<int>(call.query.heads() / call.key.heads())),
      .lse = buffers.forward.lse,
      .lse_gradient = view_if_any(problem_.optional.lse, buffers.optional.lse),
      .plain_row_terms = sink_gradient_ ? room_.plain_row_terms.in(buffers.workspace) : nullptr,
      .coarse = coarse,
      .queries = static_cast<int>(call.query.tokens()),
      .scale = ScoreScale::of(static_cast<float>(scale_of(call))),
      .input_scales = input_scales_of(call, buffers)};
  start_.launch(static_cast<unsigned>(room_.slots), params, queue);
  if (bounds_.most[kTiles] > 0)
    sum_over_keys(buffers, findings, quantized.keys, params.slots, queue);
  finish_.launch(static_cast<unsigned>(room_.slots), params, queue);
  if (sink_gradient_) sink_gradient_->launch(problem_, buffers, {params.plain_row_terms}, queue);
  if (fallback_) {
    BackwardBuffers again = buffers;
    again.workspace = room_.fallback.in(buffers.workspace);
    fallback_->launch(again, coarse, queue);
  }
}

}  // namespace foveal::cuda
