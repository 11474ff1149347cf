// Which block of queries each worker of a persistent grid takes next.
#pragma once

#include "common/divisor.hpp"

namespace foveal {

struct QueryBlock {
  int head;  ///< Counted through the whole batch.
  int first_query;
  int queries;  ///< May reach past the last one.
};

/// A line of blocks, one to a position. If the last round would leave most workers idle, its blocks
/// are cut into pieces.
class BlockLine {
 public:
  struct Piece {
    int place;        ///< Of the block.
    int first_query;  ///< Within the block.
    int queries;
  };

  BlockLine() = default;

  /// A block is `units` of `unit_queries`, and is cut only between them. At most 2^30 blocks.
  FOVEAL_INLINE constexpr BlockLine(int blocks, int units, int unit_queries, int workers)
      : block_queries_(units * unit_queries) {
    const int left_over = blocks % workers;
    const int piece_units = ceil_div(units, workers / larger(left_over, 1));
    pieces_ = Divisor(ceil_div(units, piece_units));
    piece_queries_ = piece_units * unit_queries;
    uncut_blocks_ = blocks - left_over;
    positions_ = uncut_blocks_ + left_over * pieces_.value();
  }

  [[nodiscard]] FOVEAL_INLINE constexpr int positions() const { return positions_; }
  [[nodiscard]] FOVEAL_INLINE constexpr int block_queries() const { return block_queries_; }

  [[nodiscard]] FOVEAL_INLINE constexpr Piece at(int position) const {
    const int cut = position - uncut_blocks_;
    const bool whole = cut < 0;
    const int skipped = whole ? 0 : cut % pieces_ * piece_queries_;
    return {uncut_blocks_ + (whole ? cut : cut / pieces_), skipped,
            smaller(block_queries_ - skipped, whole ? block_queries_ : piece_queries_)};
  }

 private:
  int block_queries_ = 0;
  Divisor pieces_;
  int piece_queries_ = 0;
  int uncut_blocks_ = 0;
  int positions_ = 0;
};

struct HeadAndBlock {
  int head, block;
};

/// The order within one sequence for workers that take the next block when they are free: heads in
/// groups that keep their K and V in the cache together, and in each the last queries first, since
/// those take longest under a causal mask.
FOVEAL_INLINE constexpr HeadAndBlock longest_first(int place, int heads, int blocks_per_head,
                                                   int group_heads) {
  const int first_head = place / (group_heads * blocks_per_head) * group_heads;
  const int within = place - first_head * blocks_per_head;
  const int members = smaller(group_heads, heads - first_head);
  return {first_head + within % members, blocks_per_head - 1 - within / members};
}

/// How many workers to deal to, where blocks cost the same but for each head's short last one. If
/// their number had a factor in common with a head's blocks, some would never get a short one.
FOVEAL_INLINE constexpr int workers_for_alike_blocks(int heads, int queries, int units,
                                                     int unit_queries, int max_workers) {
  constexpr int kMostBlocks = 8;  // With more, an idle worker costs more than this gains.
  const int head_units = ceil_div(queries, unit_queries), blocks = ceil_div(head_units, units);
  if (head_units % units == 0 || blocks > kMostBlocks || heads < max_workers) return max_workers;
  for (int workers = max_workers;; --workers) {
    bool shares_factor = false;
    for (int factor = 2; factor <= blocks; ++factor)
      shares_factor |= blocks % factor == 0 && workers % factor == 0;
    if (!shares_factor) return workers;
  }
}

/// For sequences that the host knows: deals the blocks out a round at a time. The order is fixed in
/// advance, so it needs no counter in memory and nothing to reset between calls.
///
/// The line takes the heads in groups that keep their K and V in the cache together. Under a causal
/// mask a block's cost grows with its position, so the line runs up one group and down the next,
/// ending on the cheapest blocks, and the deal changes direction every round. A worker's excess in
/// one round then cancels in the next.
class TileSchedule {
 public:
  TileSchedule() = default;

  /// `heads` counts through the whole batch. All counts are positive.
  FOVEAL_INLINE constexpr TileSchedule(int heads, int queries, int units, int unit_queries,
                                       int group_heads, int max_workers)
      : blocks_per_head_(ceil_div(queries, units * unit_queries)),
        last_group_((heads - 1) / group_heads),
        group_heads_(smaller(group_heads, heads)),
        last_group_heads_(heads - last_group_ * group_heads),
        group_blocks_(group_heads_.value() * blocks_per_head_),
        line_(heads * blocks_per_head_, units, unit_queries, max_workers),
        workers_(smaller(line_.positions(), max_workers)) {}

  [[nodiscard]] FOVEAL_INLINE constexpr int workers() const { return workers_; }

  /// True in round 0 for every worker. Once false, it stays so.
  [[nodiscard]] FOVEAL_INLINE constexpr bool has_block(int worker, int round) const {
    return position(worker, round) < line_.positions();
  }

  [[nodiscard]] FOVEAL_INLINE constexpr QueryBlock block(int worker, int round) const {
    const BlockLine::Piece piece = line_.at(position(worker, round));
    const int group = piece.place / group_blocks_;
    const int within = piece.place % group_blocks_;
    const Divisor heads = group == last_group_ ? last_group_heads_ : group_heads_;
    const bool descending = ((last_group_ - group) & 1) == 0;
    const int index = descending ? blocks_per_head_ - 1 - within / heads : within / heads;
    return {group * group_heads_.value() + within % heads,
            index * line_.block_queries() + piece.first_query, piece.queries};
  }

 private:
  [[nodiscard]] FOVEAL_INLINE constexpr int position(int worker, int round) const {
    return round * workers_ + ((round & 1) == 0 ? worker : workers_ - 1 - worker);
  }

  int blocks_per_head_ = 0;
  int last_group_ = 0;
  Divisor group_heads_, last_group_heads_, group_blocks_;
  BlockLine line_;
  int workers_ = 0;
};

}  // namespace foveal
