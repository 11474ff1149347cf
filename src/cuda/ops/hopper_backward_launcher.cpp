#include "cuda/ops/hopper_backward_launcher.hpp"

#include <algorithm>

#include "core/features.hpp"
#include "core/problem.hpp"
#include "cuda/ops/hopper_config.hpp"
#include "cuda/ops/hopper_support.hpp"
#include "cuda/ops/launch_support.hpp"
#include "cuda/runtime/device.hpp"

namespace foveal::cuda {
namespace {

BackwardConfig backward_config_of(const BackwardProblem& problem) {
  ForwardConfig call = features_of(problem.forward);
  // What makes no difference here must not make another program.
  call.sliding = call.sinks = false;
  for (TermConfig* term : {&call.mask, &call.bias}) {
    if (term->present()) term->layout = TermLayout::scattered;
  }
  return {.call = call,
          .gradient = problem.query_gradient.dtype,
          .packed = problem.forward.extras.query_offsets.has_value(),
          .bias_gradient = problem.optional.bias && call.bias.present(),
          .mask_gradient = problem.optional.mask && call.mask.present(),
          .deterministic = problem.deterministic};
}

Program program_of(const BackwardConfig& config) {
  const auto slot_entry = [](const char* name) {
    return entry_point(name, "SlotParams", concat(name, "<kConfig>"), "kBackwardConsumerThreads");
  };
  return {concat(std::boolalpha,
                 "#include \"cuda/device/hopper/backward/backward.cuh\"\n"
                 "using namespace foveal::cuda;\n"
                 "constexpr BackwardConfig kConfig{.call = ",
                 spelling_of(config.call), ", .gradient = ", spelling_of(config.gradient),
                 ", .packed = ", config.packed, ", .bias_gradient = ", config.bias_gradient,
                 ", .mask_gradient = ", config.mask_gradient,
                 ", .deterministic = ", config.deterministic, "};\n",
                 entry_point("backward", "BackwardParams", "HopperBackward<kConfig>::run",
                             "kBackwardThreads, 1"),
                 slot_entry("start_slot"), slot_entry("finish_slot"),
                 entry_point("clear", "ClearParams", "clear", "kClearThreads")),
          concat("sm_", kHopperSm, "a")};
}

/// Where a head's tiles differ in cost, enough heads run side by side for the last round to be
/// short.
int cached_heads_of(const AttentionProblem& call, const DeviceInfo& device) {
  if (!call.causal || call.window_left) return 1;
  const int tiles = std::max(1, ceil_div(typical_mask(call).keys, kTileKeys));
  return clamped(2 * device.multiprocessors / tiles, 1, static_cast<int>(call.key.heads()));
}

}  // namespace

std::vector<Program> programs_of(const BackwardProblem& problem) {
  std::vector<Program> programs = Survey::programs(problem.forward, kHopperSm);
  programs.push_back(program_of(backward_config_of(problem)));
  if (has_added_term(problem.forward))
    programs.push_back(GeneralBackwardLauncher::program(problem, kHopperSm));
  return programs;
}

HopperBackwardLauncher::HopperBackwardLauncher(const BackwardProblem& problem,
                                               const DeviceInfo& device)
    : problem_(problem),
      config_(backward_config_of(problem)),
      bounds_(SequenceBounds::of(problem.forward, config_.tile_queries())),
      cached_heads_(cached_heads_of(problem.forward, device)),
      slots_(problem.forward.query.heads() * bounds_.most[kBlocks]),
      survey_(problem.forward, config_.tile_queries() / kWarpgroupQueries, device.multiprocessors,
              layout_),
      clear_(program_of(config_), "foveal_clear", device.device.index, kClearThreads),
      start_(program_of(config_), "foveal_start_slot", device.device.index,
             kBackwardConsumerThreads),
      backward_(program_of(config_), "foveal_backward", device.device.index, kBackwardThreads,
                config_.shared_bytes()),
      finish_(program_of(config_), "foveal_finish_slot", device.device.index,
              kBackwardConsumerThreads),
      row_terms_(layout_.reserve_for<float>(slots_ * 2 * config_.tile_queries())),
      query_sums_(layout_.reserve_for<float>(slots_ * kQueryTileElements)) {
  if (problem.deterministic)
    turns_ = layout_.reserve_for<u32>(slots_ * (kBackwardConsumerThreads / 32) + 1);
  if (problem.optional.sinks) {
    const TensorDesc& query = problem.forward.query;
    plain_row_terms_ = layout_.reserve_for<float>(query.batch() * query.heads() * query.tokens());
    sink_gradient_.emplace(problem);
  }
  if (has_added_term(problem.forward)) {
    coarse_ = layout_.reserve_for<u32>(1);
    fallback_workspace_ =
        layout_.reserve_for<u8>(fallback_.emplace(problem, device).workspace_bytes());
  }
}

void HopperBackwardLauncher::clear(const TensorDesc& tensor, void* address,
                                   LaunchQueue& queue) const {
  const bool words = why_unaligned("", tensor).has_value() || tensor.dim() % 8 != 0;
  const auto row_chunks = static_cast<int>(tensor.dim() * size_of(tensor.dtype) / (words ? 4 : 16));
  const i64 chunks = tensor.batch() * tensor.heads() * tensor.tokens() * row_chunks;
  clear_.launch(static_cast<unsigned>(std::min<i64>(ceil_div<i64>(chunks, kClearThreads), 1 << 16)),
                ClearParams{at_address(view_of(tensor), address), static_cast<int>(tensor.tokens()),
                            row_chunks, words, chunks},
                queue);
}

void HopperBackwardLauncher::sum_over_keys(const BackwardBuffers& buffers, const Findings& findings,
                                           const SlotArrays& slots, LaunchQueue& queue) const {
  const AttentionProblem& call = problem_.forward;
  const AttentionBuffers& given = buffers.forward;
  const auto queries = static_cast<int>(call.query.tokens());
  const ScoreScale scale = ScoreScale::of(static_cast<float>(scale_of(call)));
  backward_.launch(
      static_cast<unsigned>(call.key.heads() * bounds_.most[kTiles]),
      BackwardParams{
          .query_map = encode_map(call.query, given.query, queries, config_.tile_queries()),
          .key_map = encode_map(call.key, given.key, bounds_.end_key, kTileKeys),
          .value_map = encode_map(call.value, given.value, bounds_.end_key, kTileKeys),
          .output_gradient_map = encode_map(problem_.output_gradient, buffers.output_gradient,
                                            queries, config_.tile_queries()),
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
          .scale_log2 = scale.sign * scale.log2},
      queue);
}

void HopperBackwardLauncher::run(const BackwardBuffers& buffers, void* stream) const {
  const AttentionProblem& call = problem_.forward;
  const ContextScope context(call.query.device.index);
  LaunchQueue queue{stream};
  AttentionBuffers surveyed = buffers.forward;
  surveyed.workspace = buffers.workspace;
  const Findings findings = survey_.launch(call, surveyed, queue);

  if (bounds_.ragged || mask_of(call).keys < call.key.tokens()) {  // Some keys may be in no tile.
    clear(problem_.key_gradient, buffers.key_gradient, queue);
    clear(problem_.value_gradient, buffers.value_gradient, queue);
  }
  if (problem_.optional.bias) clear(*problem_.optional.bias, buffers.optional.bias, queue);
  if (problem_.optional.mask) clear(*problem_.optional.mask, buffers.optional.mask, queue);

  u32* coarse = fallback_ ? coarse_.in(buffers.workspace) : nullptr;
  if (fallback_) clear({.dtype = DType::float32, .shape = {1, 1, 1, 1}}, coarse, queue);

  const SlotParams params{
      .table = findings.table,
      .slots = {row_terms_.in(buffers.workspace), query_sums_.in(buffers.workspace),
                turns_.in(buffers.workspace), slots_},
      .output = at_address(view_of(call.output), buffers.forward.output),
      .output_gradient = at_address(view_of(problem_.output_gradient), buffers.output_gradient),
      .query_gradient = at_address(view_of(problem_.query_gradient), buffers.query_gradient),
      .lse = buffers.forward.lse,
      .lse_gradient = view_if_any(problem_.optional.lse, buffers.optional.lse),
      .plain_row_terms = sink_gradient_ ? plain_row_terms_.in(buffers.workspace) : nullptr,
      .coarse = coarse,
      .queries = static_cast<int>(call.query.tokens()),
      .scale = static_cast<float>(scale_of(call))};
  start_.launch(static_cast<unsigned>(slots_), params, queue);
  if (bounds_.most[kTiles] > 0) sum_over_keys(buffers, findings, params.slots, queue);
  finish_.launch(static_cast<unsigned>(slots_), params, queue);
  if (sink_gradient_) sink_gradient_->launch(problem_, buffers, params.plain_row_terms, queue);
  if (fallback_) {
    BackwardBuffers again = buffers;
    again.workspace = fallback_workspace_.in(buffers.workspace);
    fallback_->launch(again, coarse, queue);
  }
}

}  // namespace foveal::cuda
