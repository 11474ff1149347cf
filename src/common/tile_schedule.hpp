// Which block of queries each worker of a persistent grid takes next. The order is fixed in
// advance, so it needs no counter in memory and nothing to reset between calls.
#pragma once

#include "common/divisor.hpp"

namespace foveal {

struct QueryBlock {
  int head;  ///< Counted through the whole batch.
  int first_query;
};

/// Lays all blocks in one line, and deals them out a round at a time.
///
/// The line takes the heads in groups that keep their K and V in the cache together. Under a causal
/// mask a block's cost grows with its position, so the line runs up one group and down the next,
/// ending on the cheapest blocks, and the deal changes direction every round. A worker's excess in
/// one round then cancels in the next.
class TileSchedule {
 public:
  TileSchedule() = default;

  /// `heads` counts through the whole batch. All counts are positive, and the blocks at most 2^30.
  FOVEAL_INLINE constexpr TileSchedule(int heads, int queries, int block_queries, int group_heads,
                                       int max_workers)
      : blocks_per_head_(ceil_div(queries, block_queries)),
        block_queries_(block_queries),
        blocks_(heads * blocks_per_head_),
        workers_(smaller(blocks_, max_workers)),
        last_group_((heads - 1) / group_heads),
        group_heads_(smaller(group_heads, heads)),
        last_group_heads_(heads - last_group_ * group_heads),
        group_blocks_(group_heads_.value() * blocks_per_head_) {}

  [[nodiscard]] FOVEAL_INLINE constexpr int workers() const { return workers_; }

  /// True in round 0 for every worker. Once false, it stays so.
  [[nodiscard]] FOVEAL_INLINE constexpr bool has_block(int worker, int round) const {
    return position(worker, round) < blocks_;
  }

  [[nodiscard]] FOVEAL_INLINE constexpr QueryBlock block(int worker, int round) const {
    const int group = position(worker, round) / group_blocks_;
    const int within = position(worker, round) % group_blocks_;
    const Divisor heads = group == last_group_ ? last_group_heads_ : group_heads_;
    const bool descending = ((last_group_ - group) & 1) == 0;
    const int index = descending ? blocks_per_head_ - 1 - within / heads : within / heads;
    return {group * group_heads_.value() + within % heads, index * block_queries_};
  }

 private:
  [[nodiscard]] FOVEAL_INLINE constexpr int position(int worker, int round) const {
    return round * workers_ + ((round & 1) == 0 ? worker : workers_ - 1 - worker);
  }

  int blocks_per_head_ = 0;
  int block_queries_ = 0;
  int blocks_ = 0;
  int workers_ = 0;
  int last_group_ = 0;
  Divisor group_heads_, last_group_heads_, group_blocks_;
};

}  // namespace foveal
