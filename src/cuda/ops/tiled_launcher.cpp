#include "cuda/ops/tiled_launcher.hpp"

#include <algorithm>

#include "core/cache_layout.hpp"
#include "core/features.hpp"
#include "core/problem.hpp"
#include "cuda/ops/forward_tiles.hpp"
#include "cuda/ops/launch_support.hpp"
#include "cuda/ops/tiled_config.hpp"
#include "cuda/ops/tiled_layout.hpp"
#include "cuda/ops/tiled_support.hpp"
#include "cuda/runtime/device.hpp"

namespace foveal::cuda {
namespace {

bool is_triangular(const AttentionProblem& problem, const ForwardConfig& config) {
  const Mask mask = mask_of(problem);
  return config.ragged ? problem.causal : mask.key_end(0) < mask.keys;
}

/// Where a head's blocks differ in cost, several heads run side by side, which evens out better.
int cached_keys_of(const AttentionProblem& problem, const ForwardConfig& config,
                   const DeviceInfo& device) {
  if (!is_triangular(problem, config) || config.sliding || config.whole_heads) return 0;
  // The L2 cache has two halves, and each may hold a copy.
  return static_cast<int>(device.l2_bytes / 2) / (2 * (config.key_dim + config.value_dim));
}

/// The workers among which the last blocks are cut into pieces. For one, none is.
int sharers_of(const ForwardConfig& config, const DeviceInfo& device) {
  return config.on_hopper() && !config.whole_heads ? device.multiprocessors : 1;
}

TileSchedule schedule_of(const AttentionProblem& problem, const ForwardConfig& config,
                         const ForwardParams& params, int workers) {
  const auto heads = static_cast<int>(problem.query.batch() * problem.query.heads());
  if (!is_triangular(problem, config)) {
    workers = workers_for_alike_blocks(heads, params.queries, config.consumers, kWarpgroupQueries,
                                       workers);
    return {heads,  params.queries, config.consumers, kWarpgroupQueries, TileSchedule::kAlike,
            workers};
  }
  const int64_t key_heads = std::max(1, params.cached_keys / std::max(1, params.keys));
  const auto tail_heads =
      static_cast<int>(std::min<int64_t>(heads, key_heads * params.group_size.value()));
  return {heads, params.queries, config.consumers, kWarpgroupQueries, tail_heads, workers};
}

ForwardParams params_of(const AttentionProblem& problem, const ForwardConfig& config,
                        const SequenceBounds& bounds, const DeviceInfo& device) {
  const auto group_size = static_cast<int>(problem.query.heads() / problem.key.heads());
  ForwardParams params{.query = problem.staged.query
                                    ? staged_query(problem.query, problem.staged.query->words)
                                    : view_of(problem.query),
                       .output = view_of(problem.output),
                       .queries = static_cast<int>(problem.query.tokens()),
                       .keys = static_cast<int>(row_keys(problem)),
                       .key_heads = Divisor(static_cast<int>(problem.key.heads())),
                       .group_size = Divisor(group_size),
                       .scale = ScoreScale::of(static_cast<float>(scale_of(problem))),
                       .cap = softcap_of(problem),
                       .cached_keys = cached_keys_of(problem, config, device)};
  if (config.needs_room()) params.scale = params.scale.with_room();
  if (config.scouted()) {
    params.line = BlockLine(static_cast<int>(problem.query.heads() * bounds.most[kBlocks]),
                            config.consumers, kWarpgroupQueries, sharers_of(config, device));
  } else {
    params.schedule = schedule_of(problem, config, params, device.multiprocessors);
  }
  return params;
}

int workers_of(const ForwardParams& params, const ForwardConfig& config, const DeviceInfo& device) {
  if (!config.on_hopper()) return params.line.positions();
  if (config.ragged) return device.multiprocessors;
  return config.scouted() ? std::min(params.line.positions(), device.multiprocessors)
                          : params.schedule.workers();
}

}  // namespace

TiledLauncher::Room::Room(const AttentionProblem& problem, const ForwardConfig& config,
                          const SequenceBounds& bounds, int workers)
    : survey(problem, bounds, layout) {
  if (const auto prepared = preparation_of(config); prepared && bounds.most[kTiles] > 0)
    preparation.emplace(problem, *prepared, bounds, layout);
  if (config.widens() && bounds.most[kTiles] > 0) {
    if (config.score_bytes() == 2)
      wide_keys = Widening::reserve(problem.key, bounds.end_key, layout);
    if (!config.fp8_values) wide_values = Widening::reserve(problem.value, bounds.end_key, layout);
  }
  const bool shelves_used = config.fp8_values || ceil_div(bounds.end_key, kTileKeys) >= kBankTiles;
  if (!config.shelf_on_chip && shelves_used)
    shelves = layout.reserve_for<u8>(static_cast<size_t>(workers) * config.shelf_bytes());
}

TiledLauncher::TiledLauncher(const AttentionProblem& problem, const ForwardConfig& config,
                             const DeviceInfo& device)
    : problem_(problem),
      config_(config),
      bounds_(SequenceBounds::of(problem, config.block_queries())),
      params_(params_of(problem, config, bounds_, device)),
      workers_(workers_of(params_, config, device)),
      room_(problem, config, bounds_, workers_),
      survey_(problem, config.block_queries(), sharers_of(config, device), room_.survey),
      forward_(program_of(config, device.sm), "foveal_forward", device.device.index,
               config.threads(), config.shared_bytes()) {
  if (const auto preparation = preparation_of(config); preparation && room_.preparation)
    preparation_.emplace(problem, *preparation, bounds_, *room_.preparation);
  if (room_.wide_keys) wide_keys_.emplace(problem.key, bounds_.end_key, *room_.wide_keys);
  if (room_.wide_values) wide_values_.emplace(problem.value, bounds_.end_key, *room_.wide_values);
}

size_t TiledLauncher::workspace_bound(const AttentionProblem& largest, ForwardConfig config,
                                      const DeviceInfo& device) {
  // With other extents, a mask or a bias may be read in a way that changes the tiles.
  if (config.on_hopper() && (largest.extras.mask || largest.extras.bias)) {
    config.consumers = kMaxConsumers;
    config.shelf_on_chip = false;
  }
  const SequenceBounds bounds = SequenceBounds::up_to(largest, config.block_queries());
  return Room(largest, config, bounds, device.multiprocessors).layout.bytes();
}

TensorMap TiledLauncher::map_of(const TensorDesc& tensor, const std::optional<Widening>& widening,
                                const void* address, void* workspace, LaunchQueue& queue) const {
  if (bounds_.most[kTiles] == 0) return {};
  if (problem_.extras.page_table) {
    const auto page_keys = static_cast<int>(tensor.tokens());
    return encode_map(tensor, address, page_keys, std::min(page_keys, kTileKeys));
  }
  if (!widening) return encode_map(tensor, address, bounds_.end_key, kTileKeys);
  return encode_map(widening->result(), widening->launch(address, workspace, queue),
                    bounds_.end_key, kTileKeys);
}

void TiledLauncher::run(const AttentionBuffers& buffers, void* stream) const {
  const ContextScope context(problem_.query.device.index);
  LaunchQueue queue{stream};
  ForwardParams params = params_;
  params.query = at_address(params.query, buffers.query);
  params.output = at_address(params.output, buffers.output);
  params.lse = buffers.lse;
  params.peaks = buffers.peaks;
  params.terms = score_terms_of(problem_, buffers.extras);
  params.dropout = dropout_of(problem_, buffers.extras);
  if (room_.shelves) params.shelves = room_.shelves->in(buffers.workspace);

  const Findings findings = survey_.launch(problem_, buffers, queue);
  params.table = findings.table;
  params.seen = findings.seen;
  params.summary = findings.summary;
  params.tickets = findings.tickets;
  if (config_.cache.present || !config_.on_hopper()) params.cache = cache_of(problem_, buffers);
  if (config_.on_hopper() && !config_.int8_scores && !config_.dequantizes_keys())
    params.key_map = map_of(problem_.key, wide_keys_, buffers.key, buffers.workspace, queue);
  if (config_.on_hopper() && !config_.fp8_values && !config_.dequantizes_values())
    params.value_map =
        map_of(problem_.value, wide_values_, buffers.value, buffers.workspace, queue);
  if (preparation_) {
    const QuantizedOperands operands = preparation_->launch(buffers, findings, queue, params.cache);
    params.quantized_keys = operands.keys;
    params.quantized_values = operands.values;
  }
  if (const auto& staged = problem_.staged.key; staged && config_.staged_keys)
    params.quantized_keys = staged_keys(problem_.key, staged->words, buffers.key);
  if (const auto& staged = problem_.staged.value; staged && config_.staged_values)
    params.quantized_values = staged_values(problem_.value, staged->words, buffers.value);
  forward_.launch(workers_, params, queue);
}

}  // namespace foveal::cuda
