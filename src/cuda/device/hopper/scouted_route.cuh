// Jobs and tiles as the scout announces them. The interface is FixedRoute's.
#pragma once

#include "cuda/device/hopper/scout.cuh"

namespace foveal::cuda {

template <ForwardConfig Config>
class ScoutedRoute {
 public:
  using Shared = NoticeBoard<Config>;

  /// The notice is valid until the keys are released.
  template <bool Edge>
  struct Step {
    static constexpr bool kEdge = Edge;

    const ForwardParams& params;
    const Notice& notice;
    int tile;
    int attended;
    u32 task;
    bool cut = Edge;

    FOVEAL_DEVICE int count() const { return attended; }
    FOVEAL_DEVICE bool with_mask() const { return (task & Task::kMasked) != 0; }

    /// The rows' bits of a boolean mask travel during Q·K.
    FOVEAL_DEVICE Visible start_reading(Rows<Config> rows) const {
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

    FOVEAL_DEVICE Visible visible(Rows<Config> rows, Visible bits) const {
      const Visible band = rows.in_band(tile);
      const u32 seen = Config.with_seen ? notice.seen.words[lane_index() % 4] : KeyBits::kAll;
      return {band[0] & bits[0] & seen, band[1] & bits[1] & seen};
    }
  };

  template <class Loader>
  static FOVEAL_DEVICE void produce(const ForwardParams& params, Shared& shared,
                                    Rings<Config>& rings, const Loader& loader) {
    Scout<Config, Loader>(params, shared, rings, loader).run();
  }

  FOVEAL_DEVICE ScoutedRoute(const ForwardParams& params, Shared& shared, Feed<Config>& feed,
                             int consumer)
      : params_(params), shared_(shared), feed_(feed), consumer_(consumer) {
    feed_.await_keys();
    feed_.pass_over_notice();
  }

  /// These two know a round once the one before has been walked.
  FOVEAL_DEVICE bool has_job(int round) const { return uniform(job(round).block().queries) > 0; }
  FOVEAL_DEVICE Rows<Config> rows(int round) const {
    Rows<Config> rows = Rows<Config>::of(job(round), consumer_);
    rows.first_query = uniform(rows.first_query);
    return rows;
  }

  /// The scout does that.
  FOVEAL_DEVICE void prefetch(int) const {}

  template <class Attend>
  FOVEAL_DEVICE void walk(Rows<Config>, Attend attend) {
    int attended = 0;
    u32 task = await_task();
    const auto visit = [&](auto edge, bool cut) {
      const Notice& notice = shared_.notices[feed_.key_stage()];
      attend(Step<edge.kValue>{params_, notice, notice.tile, attended++, task, cut});
      task = await_task();
    };
#pragma unroll 1
    while (task != Task::kNewJob) {
      if constexpr (Config.with_terms()) {  // Their code is long, so there is one copy of it.
#pragma unroll 1
        while (task & Task::kLive) visit(Flag<true>{}, (task & Task::kCut) != 0);
      } else {
#pragma unroll 1
        while (task == Task::kLive) visit(Flag<false>{}, false);
#pragma unroll 1
        while (task & Task::kCut) visit(Flag<true>{}, true);
      }
#pragma unroll 1
      for (; task == 0; task = await_task()) feed_.pass_over();
    }
    feed_.pass_over_notice();
  }

 private:
  FOVEAL_DEVICE ScoutedJob job(u32 round) const { return {&shared_.jobs[round % shared_.kJobs]}; }

  FOVEAL_DEVICE u32 await_task() const {
    feed_.await_keys();
    const auto* tasks = reinterpret_cast<const u8*>(&shared_.notices[feed_.key_stage()].tasks);
    return uniform(tasks[consumer_]);
  }

  const ForwardParams& params_;
  Shared& shared_;
  Feed<Config>& feed_;
  int consumer_;
};

}  // namespace foveal::cuda
