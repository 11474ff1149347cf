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
/// Under a causal mask a block's cost grows with its index. So a worker takes *pairs* of blocks
/// from opposite ends of two heads, which all cost the same, or with a window nearly so. The last
/// heads are the *tail*: it lends the pairs that fill the last paired round, and the rest of it is
/// dealt longest first, changing direction every round.
class TileSchedule {
 public:
  /// For `tail_heads`, where all blocks cost about the same. They then go head by head.
  static constexpr int kAlike = 0;

  TileSchedule() = default;

  /// `heads` counts through the whole batch, and the tail has at least `tail_heads`, if there are
  /// as many. All other counts are positive.
  FOVEAL_INLINE constexpr TileSchedule(int heads, int queries, int units, int unit_queries,
                                       int tail_heads, int max_workers)
      : head_blocks_(ceil_div(queries, units * unit_queries)),
        line_(heads * head_blocks_.value(), units, unit_queries, max_workers),
        workers_(smaller(line_.positions(), max_workers)) {
    if (tail_heads == kAlike) return;
    const int blocks = head_blocks_.value();
    // A tail of fewer rounds has too little left to even out, once it has lent its pairs.
    const int least = larger(tail_heads, ceil_div(4 * max_workers, blocks));
    first_tail_head_ = larger(heads - least, 0) / 2 * 2;
    tail_heads_ = Divisor(heads - first_tail_head_);
    tail_blocks_ = tail_heads_.value() * blocks;
    head_pairs_ = first_tail_head_ / 2 * blocks;
    paired_rounds_ = 2 * ceil_div(head_pairs_, max_workers);
    first_tail_place_ = head_pairs_ + paired_rounds_ / 2 * max_workers;
  }

  [[nodiscard]] FOVEAL_INLINE constexpr int workers() const { return workers_; }

  /// True in round 0 for every worker. Once false, it stays so.
  [[nodiscard]] FOVEAL_INLINE constexpr bool has_block(int worker, int round) const {
    return position(worker, round) < line_.positions();
  }

  [[nodiscard]] FOVEAL_INLINE constexpr QueryBlock block(int worker, int round) const {
    const BlockLine::Piece piece = line_.at(position(worker, round));
    const bool paired = round < paired_rounds_, second = paired && (round & 1) != 0;
    const int pair = (round >> 1) * workers_ + worker, lent = pair - head_pairs_;
    const bool in_tail = paired ? lent >= 0 : tail_blocks_ > 0;
    const int place = !paired    ? piece.place - first_tail_place_
                      : lent < 0 ? pair
                      : second   ? tail_blocks_ - 1 - lent
                                 : lent;
    // The tail goes through its heads first, and the others through a head's blocks.
    const Divisor run = in_tail ? tail_heads_ : head_blocks_;
    const int runs = place / run, rest = place % run;
    const int head = in_tail ? first_tail_head_ + rest : paired ? 2 * runs + second : runs;
    const int last = head_blocks_.value() - 1;
    const int index = in_tail ? last - runs : second ? rest : last - rest;
    return {head, index * line_.block_queries() + piece.first_query, piece.queries};
  }

 private:
  [[nodiscard]] FOVEAL_INLINE constexpr int position(int worker, int round) const {
    return round * workers_ + ((round & 1) == 0 ? worker : workers_ - 1 - worker);
  }

  Divisor head_blocks_;
  BlockLine line_;
  int workers_ = 0;
  int head_pairs_ = 0, paired_rounds_ = 0;
  Divisor tail_heads_;
  int first_tail_head_ = 0, tail_blocks_ = 0;
  int first_tail_place_ = 0;  ///< Of the block that the tail lends first, were it in the line.
};

}  // namespace foveal
