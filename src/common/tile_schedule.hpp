// Which block of queries each worker of a persistent grid takes next. The order is fixed in
// advance, so it needs no counter in memory and nothing to reset between calls.
#pragma once

#include "common/divisor.hpp"

namespace foveal {

struct QueryBlock {
  int head;  ///< Counted through the whole batch.
  int first_query;
  int queries;  ///< May reach past the last one.
};

/// Lays all blocks in one line, and deals them out a round at a time.
///
/// The line takes the heads in groups that keep their K and V in the cache together. Under a causal
/// mask a block's cost grows with its position, so the line runs up one group and down the next,
/// ending on the cheapest blocks, and the deal changes direction every round. A worker's excess in
/// one round then cancels in the next. If the last round would leave most workers idle, its blocks
/// are cut into pieces.
class TileSchedule {
 public:
  TileSchedule() = default;

  /// `heads` counts through the whole batch. A block is `units` of `unit_queries`, and is cut only
  /// between them. All counts are positive, and the blocks at most 2^30.
  FOVEAL_INLINE constexpr TileSchedule(int heads, int queries, int units, int unit_queries,
                                       int group_heads, int max_workers)
      : block_queries_(units * unit_queries),
        blocks_per_head_(ceil_div(queries, block_queries_)),
        last_group_((heads - 1) / group_heads),
        group_heads_(smaller(group_heads, heads)),
        last_group_heads_(heads - last_group_ * group_heads),
        group_blocks_(group_heads_.value() * blocks_per_head_) {
    const int blocks = heads * blocks_per_head_;
    const int left_over = blocks % max_workers;
    const int piece_units = ceil_div(units, max_workers / larger(left_over, 1));
    pieces_ = Divisor(ceil_div(units, piece_units));
    piece_queries_ = piece_units * unit_queries;
    uncut_blocks_ = blocks - left_over;
    positions_ = uncut_blocks_ + left_over * pieces_.value();
    workers_ = smaller(positions_, max_workers);
  }

  [[nodiscard]] FOVEAL_INLINE constexpr int workers() const { return workers_; }

  /// True in round 0 for every worker. Once false, it stays so.
  [[nodiscard]] FOVEAL_INLINE constexpr bool has_block(int worker, int round) const {
    return position(worker, round) < positions_;
  }

  [[nodiscard]] FOVEAL_INLINE constexpr QueryBlock block(int worker, int round) const {
    const int cut = position(worker, round) - uncut_blocks_;
    const bool whole = cut < 0;
    QueryBlock block = block_at(uncut_blocks_ + (whole ? cut : cut / pieces_));
    const int skipped = whole ? 0 : cut % pieces_ * piece_queries_;
    block.first_query += skipped;
    block.queries = smaller(block_queries_ - skipped, whole ? block_queries_ : piece_queries_);
    return block;
  }

 private:
  [[nodiscard]] FOVEAL_INLINE constexpr QueryBlock block_at(int place) const {
    const int group = place / group_blocks_;
    const int within = place % group_blocks_;
    const Divisor heads = group == last_group_ ? last_group_heads_ : group_heads_;
    const bool descending = ((last_group_ - group) & 1) == 0;
    const int index = descending ? blocks_per_head_ - 1 - within / heads : within / heads;
    return {group * group_heads_.value() + within % heads, index * block_queries_, block_queries_};
  }

  [[nodiscard]] FOVEAL_INLINE constexpr int position(int worker, int round) const {
    return round * workers_ + ((round & 1) == 0 ? worker : workers_ - 1 - worker);
  }

  int block_queries_ = 0;
  int blocks_per_head_ = 0;
  int last_group_ = 0;
  Divisor group_heads_, last_group_heads_, group_blocks_;
  Divisor pieces_;
  int piece_queries_ = 0;
  int uncut_blocks_ = 0;
  int positions_ = 0;
  int workers_ = 0;
};

}  // namespace foveal
