#include "cuda/ops/general_support.hpp"

#include <algorithm>
#include <bit>

#include "core/cache_layout.hpp"
#include "core/features.hpp"
#include "cuda/ops/launch_support.hpp"

namespace foveal::cuda {

Refusal why_not_general(const AttentionProblem& problem, const DeviceInfo& device) {
  constexpr int kWidestHead = 512;  // Channels are summed in registers.
  if (auto reason = why_too_old(device, kTuringSm)) return reason;
  if (const int64_t dim = std::max(problem.query.dim(), problem.output.dim()); dim > kWidestHead) {
    return refuse("the head dim is ", dim, ", above its limit of ", kWidestHead);
  }
  return std::nullopt;
}

int general_tiles(int64_t channels) {
  return static_cast<int>(
      std::bit_ceil(static_cast<unsigned>(ceil_div<int64_t>(channels, kGeneralTile))));
}

unsigned general_grid(int64_t jobs) {
  return static_cast<unsigned>(std::min<int64_t>(jobs, 1 << 18));
}

GeneralParams general_params(const AttentionProblem& problem, const AttentionBuffers& buffers) {
  const TensorDesc& query = problem.query;
  const i64 query_blocks = ceil_div<i64>(query.tokens(), kGeneralTile);
  return {.query = element_view(query, buffers.query),
          .key = element_view(problem.key, buffers.key),
          .value = element_view(problem.value, buffers.value),
          .output = element_view(problem.output, buffers.output),
          .lse = buffers.lse,
          .sequences = sequences_of(problem, buffers.extras),
          .terms = score_terms_of(problem, buffers.extras),
          .dropout = dropout_of(problem, buffers.extras),
          .dim = static_cast<int>(query.dim()),
          .value_dim = static_cast<int>(problem.output.dim()),
          .heads = query.heads(),
          .group_size = query.heads() / problem.key.heads(),
          .query_blocks = query_blocks,
          .blocks = query.batch() * query.heads() * query_blocks,
          .peaks = buffers.peaks,
          .cache = cache_of(problem, buffers)};
}

}  // namespace foveal::cuda
