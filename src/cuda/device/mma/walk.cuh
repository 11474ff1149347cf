// The steps of keys that a job visits.
#pragma once

#include "cuda/device/tiled/tile_survey.cuh"

namespace foveal::cuda::mma {

template <ForwardConfig Config>
FOVEAL_DEVICE int consumer_of(int strip) {
  return Config.strips > 1 ? strip : threadIdx.x / kWarpgroupThreads;
}

template <ForwardConfig Config>
struct Stop {
  static constexpr u32 kTileSteps = kTileKeys / Config.step_keys;

  int index = 0;  ///< Counted in steps, from the job's first key.
  u32 tasks = 0;  ///< Of its tile. There are none after the last step.

  FOVEAL_DEVICE int tile() const { return u32(index) / kTileSteps; }
  FOVEAL_DEVICE int first_in_tile() const { return u32(index) % kTileSteps * Config.step_keys; }
  FOVEAL_DEVICE bool has_unseen_keys() const {
    return (tasks & Task::kEachConsumer * Task::kUnseenKeys) != 0;
  }
};

/// A stop for one consumer. The interface is that of Hopper's steps.
template <ForwardConfig Config>
struct Step {
  Rows<Config> rows;
  int index;
  u32 task;

  FOVEAL_DEVICE Step(ScoutedJob job, Stop<Config> stop, int consumer)
      : rows(Rows<Config>::of(job, consumer)),
        index(stop.index),
        task(stop.tasks >> 8 * consumer & 0xFF) {}

  FOVEAL_DEVICE bool with_mask() const { return (task & Task::kMasked) != 0; }
  /// A consumer that has no use for a tile attends it too, and sees nothing.
  FOVEAL_DEVICE bool is_cut() const { return (task & (Task::kLive | Task::kCut)) != Task::kLive; }

  FOVEAL_DEVICE Visible visible(const ForwardParams& params) const {
    if (task == 0) return {};
    const Stop<Config> stop{index};
    Visible bits = rows.in_band(index);
    if constexpr (Config.with_seen) {
      const Visible shown = shown_by_mask(params, rows, stop.tile());
      const u32 seen =
          params.seen.bits[rows.job.record->first_seen + stop.tile()].words[lane_index() % 4];
      FOVEAL_UNROLL
      for (int row = 0; row < 2; ++row)
        bits[row] &= (shown[row] & seen) >> stop.first_in_tile() / KeyBits::kWords;
    }
    return bits;
  }
};

/// Every warp sorts the tiles for itself, 32 at a time, and all find the same.
template <ForwardConfig Config>
class Walk {
 public:
  struct Shared {
    int first_tile, end_step;

    FOVEAL_DEVICE void locate(const ForwardParams&, ScoutedJob job) {
      const QueryBlock block = job.block();
      const KeyTiles steps =
          band_of<Config>(job).key_tiles(block.first_query, block.queries, Config.step_keys);
      first_tile = Stop<Config>{steps.begin}.tile();
      end_step = steps.end;
    }
  };

  FOVEAL_DEVICE Walk(const ForwardParams& params, ScoutedJob job, const Shared& shared)
      : params_(params), job_(job), shared_(shared) {}

  FOVEAL_DEVICE Stop<Config> first() { return from(shared_.first_tile); }

  FOVEAL_DEVICE Stop<Config> after(Stop<Config> last) {
    const Stop<Config> next{last.index + 1, last.tasks};
    if (next.index >= shared_.end_step) return {};
    return next.first_in_tile() != 0 ? next : from(next.tile());
  }

 private:
  static constexpr int kTileSteps = Stop<Config>::kTileSteps;

  /// The first step of the first live tile from this one on.
  FOVEAL_DEVICE Stop<Config> from(int tile) {
#pragma unroll 1
    while (tile * kTileSteps < shared_.end_step) {
      const u32 lane = u32(tile - shared_.first_tile) % 32;
      if (lane == 0) {
        const int own = tile + lane_index();
        tasks_ = own * kTileSteps < shared_.end_step ? survey_tile<Config>(params_, job_, own) : 0;
      }
      if (const u32 live = __ballot_sync(kAllLanes, tasks_ != 0) >> lane) {
        const int dead = __ffs(live) - 1;
        return {(tile + dead) * kTileSteps, __shfl_sync(kAllLanes, tasks_, lane + dead)};
      }
      tile += 32 - lane;
    }
    return {};
  }

  const ForwardParams& params_;
  ScoutedJob job_;
  const Shared& shared_;
  u32 tasks_ = 0;  // Of 32 tiles, one to a lane.
};

}  // namespace foveal::cuda::mma
