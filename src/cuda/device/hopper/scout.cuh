// The producer where lengths or masks are on the device. One warp takes the next block whenever it
// has loaded the last, sorts its tiles 32 at a time, and loads the live ones. A notice goes with
// each stage of K, to tell the consumers what to do with it.
#pragma once

#include "cuda/device/hopper/feed.cuh"
#include "cuda/device/tiled/job_search.cuh"
#include "cuda/device/tiled/tile_survey.cuh"

namespace foveal::cuda {

struct Notice {
  KeyBits seen;
  u32 tasks;  ///< A byte for each consumer.
  int tile;
  int alike;  ///< How many notices in a row, from this one, have the same tasks.
  u32 round;  ///< The job's place on the board.
};

/// Lives in shared memory.
template <ForwardConfig Config>
struct NoticeBoard {
  /// The scout is at most `stages` notices ahead of a consumer that still stores the job before.
  static constexpr u32 kJobs = 8;
  static_assert(Config.stages + 3 <= kJobs);

  JobRecord jobs[kJobs];
  Notice notices[Config.stages];
  u64 landed;  ///< A barrier, for tiles of V that the scout must clean first.

  FOVEAL_DEVICE void initialize() { ptx::barrier_init(ptx::shared_address(&landed), 1); }
};

template <ForwardConfig Config, class Loader>
class Scout {
 public:
  FOVEAL_DEVICE Scout(const ForwardParams& params, NoticeBoard<Config>& board, Rings<Config>& rings,
                      const Loader& loader)
      : params_(params), board_(board), rings_(rings), loader_(loader) {}

  FOVEAL_DEVICE void run() {
    if constexpr (Config.ragged) ptx::await_earlier_launches();
    int position = position_for(blockIdx.x);
    for (;; round_ = (round_ + 1) % board_.kJobs) {
      JobRecord& record = board_.jobs[round_];
      const bool found = describe_job<Config>(params_, record, position);
      if (lane_index() == 0) {
        rings_.keys.claim(keys_);
        board_.notices[keys_.stage()].tasks = Task::kEachConsumer * Task::kNewJob;
        board_.notices[keys_.stage()].round = round_;
        ptx::barrier_arrive(rings_.keys.filled(keys_));
      }
      keys_.advance();
      __syncwarp();
      if (!found) return;
      ptx::await_earlier_launches();
      load_tiles({&record});
      if constexpr (Config.whole_heads) {
        position = --head_blocks_ > 0 ? position + 1 : position_for(take_ticket());
      } else {
        position = take_ticket();
      }
    }
  }

 private:
  FOVEAL_DEVICE int take_ticket() const {
    return gridDim.x + uniform(lane_index() == 0 ? atomicAdd(&params_.tickets->taken, 1) : 0);
  }

  /// A ticket for a head gives its first block. The others follow it in the line.
  FOVEAL_DEVICE int position_for(int ticket) {
    if constexpr (Config.whole_heads) {
      const Divisor heads = params_.query.heads;
      for (; ticket / heads < params_.table.count; ticket = take_ticket()) {
        const TiledSequence& sequence = params_.table.at<true>(ticket / heads);
        head_blocks_ = uniform(sequence.sizes[kBlocks]);
        if (head_blocks_ > 0)
          return uniform(sequence.first(kBlocks, heads.value(), ticket % heads));
      }
      return params_.tickets->line.positions();
    } else {
      return ticket;
    }
  }

  FOVEAL_DEVICE void load_tiles(ScoutedJob job) {
#pragma unroll 1
    for (int consumer = 0; consumer < Config.consumers; ++consumer)
      prefetch_queries<32>(params_, Rows<Config>::of(job, consumer));
    const auto tiles = [&] {
      const QueryBlock block = job.block();
      return band_of<Config>(job).key_tiles(block.first_query, block.queries, kTileKeys);
    };
#pragma unroll 1
    for (int first = tiles().begin; first < tiles().end; first += 32) {
      const int tile = first + lane_index();
      const u32 tasks = tile < tiles().end ? survey_tile<Config>(params_, job, tile) : 0;
#pragma unroll 1
      for (u32 live = __ballot_sync(kAllLanes, tasks != 0); live != 0; live &= live - 1) {
        const int owner = __ffs(live) - 1;
        const u32 owned = __shfl_sync(kAllLanes, tasks, owner);
        const u32 unlike = live & __ballot_sync(kAllLanes, tasks != owned);
        load(job, first + owner, owned, __popc(live & (unlike - 1) & ~unlike));
      }
    }
  }

  FOVEAL_DEVICE void load(ScoutedJob job, int tile, u32 tasks, int alike) {
    const int lane = lane_index();
    const bool unseen = (tasks & Task::kEachConsumer * Task::kUnseenKeys) != 0;
    const bool unclean = unseen && !Config.fp8_values && !Config.dequantizes_values();
    const u32 landed = ptx::shared_address(&board_.landed);
    Notice& notice = board_.notices[keys_.stage()];
    if (lane == 0) {
      rings_.keys.claim(keys_);
      constexpr u32 kAll = KeyBits::kAll;
      notice.seen =
          unseen ? seen_keys<Config>(params_, job, tile) : KeyBits{kAll, kAll, kAll, kAll};
      notice.tasks = tasks;
      notice.tile = tile;
      notice.alike = alike;
      notice.round = round_;
      loader_.load_keys(job, tile, keys_.stage(), rings_.keys.filled(keys_));
      rings_.values.claim(values_);
      loader_.load_values(job, tile, values_.stage(),
                          unclean ? landed : rings_.values.filled(values_));
    }
    __syncwarp();
    if (unclean) {
      ptx::barrier_wait(landed, landed_parity_);
      landed_parity_ ^= 1;
      loader_.keep_values(values_.stage(), notice.seen);
      ptx::fence_async_proxy();
      __syncwarp();
      if (lane == 0) ptx::barrier_arrive(rings_.values.filled(values_));
    }
    keys_.advance();
    values_.advance();
  }

  const ForwardParams& params_;
  NoticeBoard<Config>& board_;
  Rings<Config>& rings_;
  const Loader& loader_;
  Cursor<Config> keys_, values_;
  u32 round_ = 0;
  u32 landed_parity_ = 0;
  int head_blocks_ = 0;  // Those left, with whole heads.
};

}  // namespace foveal::cuda
