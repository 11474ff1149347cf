// The constants were measured on an H100 80GB HBM3 with N(0, 1) inputs.
#include "cuda/ops/hopper_cost.hpp"

#include <algorithm>
#include <cmath>

#include "core/features.hpp"
#include "core/problem.hpp"
#include "cuda/ops/tiled_config.hpp"

namespace foveal::cuda {
namespace {

/// Of one multiprocessor, for a full block of queries.
struct BlockCost {
  double per_tile;
  double fixed;  ///< Staging Q and storing the output.
};

/// Three consumers, then two.
struct Costs {
  std::array<BlockCost, 3> three;  ///< Head dims up to 64, 96 and 128.
  std::array<BlockCost, 3> two;    ///< Up to 128, 192 and 256.
};

const Costs& costs_of(const ForwardConfig& config) {
  static constexpr Costs kExact{{{{1.42, 2.2}, {1.72, 3}, {2.03, 3.3}}},
                                {{{1.72, 3}, {1.88, 4}, {2.92, 5}}}};
  static constexpr Costs kBalanced{{{{1.35, 3}, {1.52, 4}, {1.77, 4.7}}},
                                   {{{1.55, 4}, {1.65, 5.5}, {2.42, 6.5}}}};
  static constexpr Costs kFast{{{{0.99, 3.7}, {1.18, 5.2}, {1.29, 5.2}}},
                               {{{1.1, 5}, {1.2, 7}, {1.97, 12}}}};
  static constexpr Costs kFastUnbiased{{{{1.4, 4}, {1.65, 5.7}, {1.8, 6.5}}},
                                       {{{1.55, 5}, {1.65, 7}, {2.5, 12}}}};
  if (!config.fp8_values) return config.score_bytes() == 1 ? kBalanced : kExact;
  return config.unbiased_sums ? kFastUnbiased : kFast;
}

BlockCost cost_without_dropout(const ForwardConfig& config) {
  const int dim = padded_value_dim(std::max(config.key_dim, config.value_dim));
  const Costs& costs = costs_of(config);
  if (config.consumers == 3) return costs.three.at(dim / 32 - 2);
  const BlockCost plain = costs.two.at(std::max(0, ceil_div(dim, 64) - 2));
  // Terms hide most of what the products gain, unless the heads are wide.
  const double least = costs_of({}).two[0].per_tile;
  return {config.with_terms() ? std::max(plain.per_tile, least) : plain.per_tile, plain.fixed};
}

BlockCost block_cost(const ForwardConfig& config) {
  constexpr double kDropoutPerTile = 1.7;  // About the same with two consumers as with three.
  const BlockCost cost = cost_without_dropout(config);
  return {cost.per_tile + (config.dropout ? kDropoutPerTile : 0), cost.fixed};
}

double preparation_microseconds(const ForwardConfig& config, double keys) {
  constexpr double kLaunches = 8;
  constexpr double kQuantizing = 1.8e-6;  // Of an element: two reads, and a write of half the size.
  constexpr double kWidening = 1.1e-6;
  const auto operand = [&](bool quantized, int dim) {
    if (quantized) return kQuantizing * (dim + config.tile_dim()) / 2;
    return config.widens() ? kWidening * dim : 0;
  };
  const auto preparation = preparation_of(config);
  return (preparation ? kLaunches : 0) +
         keys * ((config.staged_keys || config.fp8_scores
                      ? 0
                      : operand(config.int8_scores, config.key_dim)) +
                 (config.staged_values ? 0 : operand(config.fp8_values, config.value_dim)));
}

}  // namespace

double hopper_microseconds(Precision kernel, const AttentionProblem& problem,
                           const DeviceInfo& device) {
  constexpr double kSparseShare = 0.25;  // What a block mask is taken to keep.
  const ForwardConfig config = config_of(Family::hopper, kernel, problem, device);
  const Mask mask = typical_mask(problem);
  const auto sequences = static_cast<double>(sequence_count(problem));
  const int queries = std::max(1, mask.queries);
  const double blocks = sequences * static_cast<double>(problem.query.heads()) *
                        ceil_div(queries, config.block_queries());
  const double kept = problem.mask_block[1] > 1 ? kSparseShare : 1;
  const double tiles_per_block = std::ceil(kept * visible_pairs(mask) / queries / kTileKeys);
  const double busy_share = std::min(
      1.0, static_cast<double>(round_up(queries, kWarpgroupQueries)) / config.block_queries());
  const BlockCost cost = block_cost(config);
  const double keys =
      sequences * static_cast<double>(problem.key.heads()) * round_up(mask.keys, kTileKeys);
  return std::ceil(blocks / device.multiprocessors) *
             (cost.fixed + cost.per_tile * tiles_per_block * busy_share) +
         preparation_microseconds(config, keys);
}

}  // namespace foveal::cuda
