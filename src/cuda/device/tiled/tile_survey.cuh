// What the band, the masks and the lengths leave of each tile of a job.
#pragma once

#include "cuda/device/tiled/rows.cuh"

namespace foveal::cuda {

/// What a tile is to one consumer, in a byte. Without any of these, it is for the others.
struct Task {
  static constexpr u32 kLive = 1;
  static constexpr u32 kCut = 2;          ///< Some score is hidden by the band, or by a bit.
  static constexpr u32 kMasked = 4;       ///< An additive mask is not all zero here.
  static constexpr u32 kNewJob = 8;       ///< Hopper's, without keys: the next JobRecord is ready.
  static constexpr u32 kUnseenKeys = 16;  ///< Some key is seen by no query at all. Comes with kCut.

  static constexpr u32 kEachConsumer = 0x01010101;
};

template <ForwardConfig Config>
FOVEAL_DEVICE KeyBits seen_keys(const ForwardParams& params, ScoutedJob job, int tile) {
  if constexpr (Config.with_seen) return params.seen.bits[job.record->first_seen + tile];
  return KeyBits::below(job.band().keys - tile * kTileKeys);
}

template <ForwardConfig Config>
FOVEAL_DEVICE bool is_seen(const ForwardParams& params, ScoutedJob job, int tile, int key) {
  if constexpr (Config.with_seen) return params.seen.bits[job.record->first_seen + tile].has(key);
  return tile * kTileKeys + key < job.band().keys;
}

/// The rows of a packed sequence may straddle two tiles of the summary.
template <ForwardConfig Config>
FOVEAL_DEVICE u32 cover_of(const ForwardParams& params, Rows<Config> rows, int tile) {
  if constexpr (!Config.mask_rows && !Config.mask.present()) return TileCover::kShows;
  ptx::keep_order();
  const auto cover = [&](u32 query) {
    return params.summary.cover(rows.job.record->mask_slice, query / MaskSummary::kTileQueries,
                                u32(rows.job.first_key()) / kTileKeys + tile);
  };
  const u32 first = cover(rows.first_query);
  if constexpr (!Config.ragged) return first;
  ptx::keep_order();
  return first | cover(rows.first_query + kWarpgroupQueries - 1);
}

/// A Task for each consumer.
template <ForwardConfig Config>
FOVEAL_DEVICE u32 survey_tile(const ForwardParams& params, ScoutedJob job, int tile) {
  const KeyBits seen = seen_keys<Config>(params, job, tile);
  if (!seen.any()) return 0;
  const u32 least = seen.all() ? Task::kLive : Task::kLive | Task::kCut | Task::kUnseenKeys;
  u32 tasks = 0;
#pragma unroll 1
  for (int consumer = 0; consumer < Config.consumers; ++consumer) {
    const auto rows = Rows<Config>::of(job, consumer);
    const KeyTiles own = rows.key_tiles();
    if (tile < own.begin || tile >= own.end) continue;
    u32 task = own.is_cut(tile) ? least | Task::kCut : least;
    const u32 cover = cover_of(params, rows, tile);
    if (cover & TileCover::kAlters) task |= Config.mask_rows ? Task::kCut : Task::kMasked;
    if (cover & TileCover::kShows) tasks |= task << 8 * consumer;
  }
  return tasks;
}

/// Of a whole tile.
template <ForwardConfig Config>
FOVEAL_DEVICE Visible shown_by_mask(const ForwardParams& params, Rows<Config> rows, int tile) {
  Visible bits{KeyBits::kAll, KeyBits::kAll};
  if constexpr (Config.mask_rows) {
    const MaskSummary& summary = params.summary;
    const int key_tile = u32(rows.job.first_key()) / kTileKeys + tile;
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      bits[row] =
          summary.bits(rows.job.record->mask_slice, summary.row_of(rows.query(row)), key_tile)
              .words[lane_index() % 4];
    }
  }
  return bits;
}

}  // namespace foveal::cuda
