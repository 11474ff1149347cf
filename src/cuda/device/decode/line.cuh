// The work of one K/V head, in one line that is cut into equal stretches. Each block of rows has
// one unit for its fixed costs, then one for each tile of its keys.
#pragma once

#include "cuda/device/base.cuh"
#include "cuda/device/decode/params.hpp"

namespace foveal::cuda::decode {

/// A block of the rows that read one K/V head of one sequence. Rows are numbered by query and then
/// by head within the group.
struct RowBlock {
  int sequence;  ///< -1 for packed queries that belong to none.
  int batch, first_query;
  int first_row, rows;
};

/// Rows, and the stretches that their keys lie in. If those are several, each leaves a part.
struct Seam {
  RowBlock block;
  int first_stretch;
  int parts;
};

/// What a stretch has of one block of rows.
struct Segment {
  Sequence sequence;
  Seam seam;
  int begin_key, end_key;  ///< Counted along the cache's row. Tiles start at the first.
};

/// Every warp works it out for itself, which is sooner done than a launch that lists sequences.
template <DecodeConfig Config>
class Line {
 public:
  FOVEAL_DEVICE Line(const DecodeParams& params, int stretch) : params_(params) {
    if constexpr (Config.ragged) {
      search(stretch);
    } else {
      const int units = Entry(params, 0).units();
      if (!cut(int(params.sequences.count) * units, stretch)) return;
      entry_ = position_ / units;
      before_ = entry_ * units;
    }
  }

  /// Calls visit(segment) for each, in order.
  template <class Visit>
  FOVEAL_DEVICE void walk(Visit visit) {
#pragma unroll 1
    while (position_ < end_ && entry_ < sequences_of(params_).entries()) {
      const Entry entry(params_, entry_);
      if (position_ >= before_ + entry.units()) {
        before_ += entry.units(), ++entry_;
        continue;
      }
      const int block = (position_ - before_) / entry.block_units;
      const int start = before_ + block * entry.block_units;
      const int end = min(end_, start + entry.block_units);
      const int first_row = block * Config.block_rows(), first_stretch = start / length_;
      const RowBlock rows{entry_ < params_.sequences.count ? entry_ : -1, int(entry.sequence.batch),
                          entry.sequence.first_query, first_row,
                          min(Config.block_rows(), entry.rows - first_row)};
      const int parts = (start + entry.block_units - 1) / length_ - first_stretch + 1;
      const auto key_at = [&](int position) {
        return entry.grid_key + max(0, position - start - 1) * kDecodeTileKeys;
      };
      visit(Segment{entry.sequence, {rows, first_stretch, parts}, key_at(position_), key_at(end)});
      position_ = end;
    }
  }

  /// The rows that the stretch starts in the middle of. If there are none, they have no parts.
  FOVEAL_DEVICE Seam continued_seam(int stretch) {
    Seam seam{};
    end_ = min(end_, position_ + 1);
    walk([&](const Segment& segment) {
      if (segment.seam.first_stretch < stretch) seam = segment.seam;
    });
    return seam;
  }

 private:
  /// So that parts never outweigh the keys that they stand for.
  static constexpr int kLeastLength = larger(2, Config.row_warps);

  /// Code that is not there need not be fetched before the first key is asked for.
  static FOVEAL_DEVICE Sequences sequences_of(const DecodeParams& params) {
    Sequences sequences = params.sequences;
    if constexpr (!Config.offsets) {
      sequences.query_offsets.present = sequences.key_offsets.present = false;
      sequences.key_starts.present = false;
      sequences.key_lengths.present = true;
    }
    return sequences;
  }

  struct Entry {
    Sequence sequence;
    int rows;
    int grid_key;  ///< The start of the slice that has its first key.
    int block_units;

    FOVEAL_DEVICE Entry(const DecodeParams& params, int index) : sequence(params.alike) {
      if constexpr (Config.ragged) {
        sequence = sequences_of(params).entry(index);
      } else {
        sequence.batch = index;
      }
      const int keys = sequence.mask.keys, lead = keys == 0 ? 0 : sequence.first_key % kSliceKeys;
      rows = sequence.mask.queries * params.group_size.value();
      grid_key = sequence.first_key - lead;
      block_units = 1 + ceil_div<u32>(lead + keys, kDecodeTileKeys);
    }

    FOVEAL_DEVICE int units() const {
      return ceil_div<u32>(rows, Config.block_rows()) * block_units;
    }
  };

  /// Says whether the stretch has any work.
  FOVEAL_DEVICE bool cut(int units, int stretch) {
    const bool is_short =
        Config.cache.paged && units <= kShortStretchUnits * params_.short_stretches;
    length_ =
        max(kLeastLength, ceil_div(units, is_short ? params_.short_stretches : params_.stretches));
    position_ = stretch * length_;
    end_ = min(units, position_ + length_);
    return position_ < end_;
  }

  /// The lanes divide the entries among them, then those of the lane that has the stretch's start.
  /// Sums saturate, since bad offsets may make the sequences overlap.
  FOVEAL_DEVICE void search(int stretch) {
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int count = int(sequences_of(params_).entries()), round = 0; round == 0 || count > 1;
         ++round) {
      const int step = ceil_div(count, 32);
      int through = 0;
#pragma unroll 1
      for (int i = lane * step; i < min(count, lane * step + step); ++i)
        through = min(kMaxLineUnits, through + Entry(params_, entry_ + i).units());
      FOVEAL_UNROLL
      for (int lanes = 1; lanes < 32; lanes *= 2) {
        const int earlier = __shfl_up_sync(kAllLanes, through, lanes);
        if (lane >= lanes) through = min(kMaxLineUnits, through + earlier);
      }
      if (round == 0 && !cut(__shfl_sync(kAllLanes, through, 31), stretch)) return;
      const int passed = __popc(__ballot_sync(kAllLanes, before_ + through <= position_));
      const int skipped = __shfl_sync(kAllLanes, through, max(0, passed - 1));
      before_ += passed > 0 ? skipped : 0;
      entry_ += passed * step;
      count = min(step, count - passed * step);
    }
  }

  const DecodeParams& params_;
  int length_ = 1, position_ = 0, end_ = 0;
  int entry_ = 0, before_ = 0;  ///< The units of all earlier entries.
};

}  // namespace foveal::cuda::decode
