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
    Rows<Config> rows;
    int index;
    int attended;
    u32 task;
    bool cut = Edge;

    FOVEAL_DEVICE int count() const { return attended; }
    FOVEAL_DEVICE bool with_mask() const { return (task & Task::kMasked) != 0; }

    FOVEAL_DEVICE Visible in_mask() const { return shown_by_mask(params, rows, index); }

    /// Without the keys that no query sees.
    FOVEAL_DEVICE Visible in_band() const {
      const Visible band = rows.in_band(index);
      const u32 seen = Config.with_seen ? notice.seen.words[lane_index() % 4] : KeyBits::kAll;
      return {band[0] & seen, band[1] & seen};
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

  FOVEAL_DEVICE bool has_job() const { return uniform(job(round_).block().queries) > 0; }
  FOVEAL_DEVICE Rows<Config> rows() const { return Rows<Config>::of(job(round_), consumer_); }
  FOVEAL_DEVICE void advance() { ++round_; }
  /// The scout does that.
  FOVEAL_DEVICE void prefetch_next() const {}

  /// The round comes from the notices, so that it takes no register meanwhile.
  template <class Attend>
  FOVEAL_DEVICE void walk(Attend attend) {
    // One register counts the attended tiles, and above them those that are left of a run.
    constexpr u32 kLeft = 1 << 24;
    u32 counts = 0;
    feed_.await_keys();
    u32 task = own_task();
    const auto visit = [&](auto edge, bool cut) {
      attend(Step<edge.kValue>{params_, notice(), Rows<Config>::of(job(notice().round), consumer_),
                               notice().tile, int(counts++ % kLeft), task, cut});
      feed_.catch_up();
    };
#pragma unroll 1
    for (; task != Task::kNewJob; task = own_task()) {
      if (task == 0) {
        feed_.pass_over();
        feed_.catch_up();
      } else if constexpr (Config
                               .with_terms()) {  // Their code is long, so there is one copy of it.
        visit(Flag<true>{}, (task & Task::kCut) != 0);
      } else if (task & Task::kCut) {
        visit(Flag<true>{}, true);
      } else {
        // To wait for each notice before Q·K would cost `fast` 8%.
        counts += uniform(notice().alike) * kLeft;
#pragma unroll 1
        do {
          visit(Flag<false>{}, false);
          counts -= kLeft;
        } while (counts >= kLeft);
      }
    }
    round_ = notice().round - 1;
    feed_.pass_over_notice();
  }

 private:
  FOVEAL_DEVICE ScoutedJob job(u32 round) const { return {&shared_.jobs[round % shared_.kJobs]}; }

  FOVEAL_DEVICE const Notice& notice() const { return shared_.notices[feed_.key_stage()]; }

  FOVEAL_DEVICE u32 own_task() const {
    const auto* tasks = reinterpret_cast<const u8*>(&notice().tasks);
    return uniform(tasks[consumer_]);
  }

  const ForwardParams& params_;
  Shared& shared_;
  Feed<Config>& feed_;
  int consumer_;
  u32 round_ = 0;
};

}  // namespace foveal::cuda
