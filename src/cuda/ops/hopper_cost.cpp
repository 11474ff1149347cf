// The constants were measured on an H100 80GB HBM3 with N(0, 1) inputs.
#include "cuda/ops/hopper_cost.hpp"

#include <algorithm>
#include <cmath>

#include "core/problem.hpp"
#include "cuda/device/hopper/config.hpp"

namespace foveal::cuda {
namespace {

/// Of one multiprocessor, for a full block of queries.
struct BlockCost {
  double per_tile;
  double fixed;  ///< Staging Q and storing the output.
};

BlockCost block_cost(Precision kernel, const AttentionProblem& problem) {
  using ByWidth = std::array<BlockCost, 3>;  // Head dims up to 64, 96 and 128.
  constexpr ByWidth kExact{{{1.5, 2.2}, {1.85, 3}, {2.05, 3.5}}};
  constexpr ByWidth kBalanced{{{1.7, 3}, {1.9, 4}, {1.9, 4.7}}};
  constexpr ByWidth kFast{{{1.03, 3.7}, {1.18, 5.2}, {1.38, 6}}};
  constexpr ByWidth kFastWithLse{{{1.4, 4}, {1.65, 5.7}, {1.8, 6.5}}};
  const auto dim = static_cast<int>(std::max(problem.query.dim(), problem.value.dim()));
  const size_t width = padded_value_dim(std::min(dim, 128)) / 32 - 2;
  if (kernel == Precision::exact) return kExact.at(width);
  if (kernel == Precision::balanced) return kBalanced.at(width);
  return (problem.with_lse ? kFastWithLse : kFast).at(width);
}

double preparation_microseconds(Precision kernel, const AttentionProblem& problem, int keys) {
  constexpr double kLaunches = 10;
  constexpr double kPerByte = 0.9e-6;  // Each is read twice, and written once at half the size.
  if (kernel == Precision::exact) return 0;
  const TensorDesc& key = problem.key;
  const double bytes = static_cast<double>(key.batch() * key.heads() * key.dim()) *
                       round_up(keys, kTileKeys) * size_of(key.dtype);
  return kLaunches + kPerByte * bytes * (kernel == Precision::fast ? 2 : 1);
}

}  // namespace

double hopper_microseconds(Precision kernel, const AttentionProblem& problem,
                           const DeviceInfo& device) {
  const Mask mask = mask_of(problem);
  const int queries = std::max(1, mask.queries);
  const double blocks =
      static_cast<double>(problem.query.batch() * problem.query.heads()) * ceil_div(queries, 192);
  const double tiles_per_block = std::ceil(visible_pairs(mask) / queries / kTileKeys);
  const double busy_share =
      std::min(1.0, static_cast<double>(round_up(queries, kWarpgroupQueries)) / 192);
  const BlockCost cost = block_cost(kernel, problem);
  return std::ceil(blocks / device.multiprocessors) *
             (cost.fixed + cost.per_tile * tiles_per_block * busy_share) +
         preparation_microseconds(kernel, problem, mask.keys);
}

}  // namespace foveal::cuda
