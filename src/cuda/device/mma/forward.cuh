// Forward attention by warps: one main loop for every precision, feature and GPU.
//
// A block takes one job. A step of K travels while the last step's weights and P·V are computed,
// and its V while the scores are. So one buffer for each is enough, and two blocks share a
// multiprocessor. Registers are scarce, so a policy keeps where its operand lies in its part of
// shared memory.
#pragma once

#include "cuda/device/mma/score_products.cuh"
#include "cuda/device/mma/value_products.cuh"
#include "cuda/device/tiled/dropout.cuh"
#include "cuda/device/tiled/job_search.cuh"
#include "cuda/device/tiled/peaks.cuh"
#include "cuda/device/tiled/terms.cuh"

namespace foveal::cuda::mma {

template <ForwardConfig Config>
class Forward {
 public:
  static FOVEAL_DEVICE void run(const ForwardParams& params) {
    Shared& shared = dynamic_shared<Shared, Config.shared_bytes()>();
    ptx::await_earlier_launches();
    if (threadIdx.x < 32 && describe_job<Config>(params, shared.job, blockIdx.x) &&
        threadIdx.x == 0) {
      shared.walk.locate(params, {&shared.job});
      shared.qk.locate(params, {&shared.job});
      shared.pv.locate(params, {&shared.job});
    }
    __syncthreads();
    // The host launches as many blocks as ragged sequences could need.
    if (shared.job.block.queries > 0) Forward(params, shared).attend();
  }

 private:
  using ScoreProduct = Select<Config.int8_scores, CodedScores<Config>, WideScores<Config>>;
  using ValueProduct = Select<Config.fp8_values, Fp8Steps<Config>, WideSteps<Config>>;
  static constexpr int kStrips = Config.strips;
  static constexpr int kValuesStart =
      Config.one_buffer ? 0 : Config.step_keys * Config.key_row_bytes();
  static_assert(!Config.one_buffer || kSm < 80, "a step must wait in registers for its turn");

  struct Shared {
    QueryTiles<Config> queries;
    u8 buffers[Config.buffer_bytes()];
    JobRecord job;
    typename Walk<Config>::Shared walk;
    typename Terms<Config>::Shared terms;
    typename ValueProduct::Shared pv;
    typename ScoreProduct::Shared qk;
  };

  FOVEAL_DEVICE Forward(const ForwardParams& params, Shared& shared)
      : params_(params),
        shared_(shared),
        qk_(params, job(), shared.qk, shared.queries, shared.buffers),
        pv_(params, job(), shared.pv, shared.buffers + kValuesStart) {}

  FOVEAL_DEVICE ScoutedJob job() const { return {&shared_.job}; }
  FOVEAL_DEVICE Rows<Config> rows(int strip) const {
    return Rows<Config>::of(job(), consumer_of<Config>(strip));
  }

  FOVEAL_DEVICE void attend() {
    Walk<Config> walk(params_, job(), shared_.walk);
    Stop<Config> stop = walk.first();
    qk_.fetch(stop);
    stage_queries();
#pragma unroll 1
    while (stop.tasks != 0) {
      if constexpr (Config.one_buffer) __syncthreads();
      qk_.land();
      __syncthreads();  // K is there, and the last V is spent.
      pv_.fetch(stop);
      Scores<float, Config.step_keys> scores[kStrips];
      qk_.multiply(scores);
      observe(stop, scores);
      if constexpr (Config.one_buffer) __syncthreads();
      pv_.land();
      __syncthreads();  // V is there, and K is spent.
      const Stop<Config> next = walk.after(stop);
      qk_.fetch(next);
      accumulate(stop, scores);
      pv_.move_on(stop, next);
      stop = next;
    }
    write();
  }

  FOVEAL_DEVICE void stage_queries() {
    QueryChunks<Config> queries[kStrips];
    FOVEAL_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) queries[strip].fetch(params_, rows(strip));
    FOVEAL_UNROLL
    for (int strip = 0; strip < kStrips; ++strip)
      qk_.stage(consumer_of<Config>(strip), rows(strip), queries[strip]);
    __syncwarp();
  }

  FOVEAL_DEVICE void observe(Stop<Config> stop,
                             Scores<float, Config.step_keys> (&scores)[kStrips]) {
    FOVEAL_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      const int consumer = consumer_of<Config>(strip);
      const Step<Config> step(job(), stop, consumer);
      if constexpr (Config.with_terms()) {
        Visible visible =
            step.is_cut() ? step.visible(params_) : Visible{KeyBits::kAll, KeyBits::kAll};
        scores[strip] = Terms<Config>(shared_.terms, params_, step.rows)
                            .apply(scores[strip], qk_.shifts(consumer), step, visible);
        if (step.is_cut() || Config.early_bias) scores[strip].keep(visible);
      } else if (step.is_cut()) {
        scores[strip].keep(step.visible(params_));
      }
      peaks_[strip].observe(scores[strip]);
      pv_.observe(strip, scores[strip]);
    }
  }

  FOVEAL_DEVICE void accumulate(Stop<Config> stop,
                                const Scores<float, Config.step_keys> (&scores)[kStrips]) {
    typename ValueProduct::Weights weights[kStrips];
    FOVEAL_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      weights[strip] = pv_.weigh(strip, scores[strip]);
      if constexpr (Config.dropout) {
        pv_.drop(strip, weights[strip],
                 [&](auto keep) { for_each_kept(params_, rows(strip), stop.index, keep); });
      }
    }
    pv_.accumulate(stop, weights);
  }

  FOVEAL_DEVICE void write() {
    FOVEAL_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      const auto results = pv_.finish(strip);
      peaks_[strip].write(params_, rows(strip), results);
      // A cap has put the shifts back already.
      const auto shifts =
          Config.softcap ? Vector<float, 2>{} : qk_.shifts(consumer_of<Config>(strip));
      RowOutput<Config>(params_, rows(strip), results, shifts).write(params_);
    }
  }

  const ForwardParams& params_;
  Shared& shared_;
  ScoreProduct qk_;
  ValueProduct pv_;
  Peaks<Config> peaks_[kStrips];
};

}  // namespace foveal::cuda::mma
