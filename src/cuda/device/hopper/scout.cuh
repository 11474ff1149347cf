// The producer where lengths or masks are on the device. One warp takes the next block whenever it
// has loaded the last, sorts its tiles 32 at a time, and loads the live ones. A notice goes with
// each stage of K, to tell the consumers what to do with it.
#pragma once

#include "cuda/device/find_sequence.cuh"
#include "cuda/device/hopper/feed.cuh"
#include "cuda/device/hopper/rows.cuh"

namespace foveal::cuda {

/// What a stage is to one consumer. Without any of these, it is for the others.
struct Task {
  static constexpr u32 kLive = 1;
  static constexpr u32 kCut = 2;          ///< Some score is hidden by the band, or by a bit.
  static constexpr u32 kMasked = 4;       ///< An additive mask is not all zero here.
  static constexpr u32 kNewJob = 8;       ///< It has no keys: the next JobRecord is ready.
  static constexpr u32 kUnseenKeys = 16;  ///< Some key is seen by no query at all. Comes with kCut.
};

struct Notice {
  KeyBits seen;
  u32 tasks;  ///< A byte for each consumer.
  int tile;
  int alike;  ///< How many notices in a row, from this one, have the same tasks.
  u32 round;  ///< Of the job.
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
    for (;; ++round_) {
      JobRecord& record = board_.jobs[round_ % board_.kJobs];
      const bool found = describe(record, position);
      if (lane_index() == 0) {
        rings_.keys.claim(keys_);
        board_.notices[keys_.stage()].tasks = kEachConsumer * Task::kNewJob;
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
  static constexpr u32 kEachConsumer = 0x01010101;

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

  /// Says whether there is a block at this position. The first lane writes the record.
  FOVEAL_DEVICE bool describe(JobRecord& record, int position) const {
    const BlockLine& line = Config.ragged ? params_.tickets->line : params_.line;
    if (position >= line.positions()) {
      if (lane_index() == 0) record = {};
      return false;
    }
    const BlockLine::Piece piece = line.at(position);
    const int entry =
        find_sequence<Config.ragged>(params_.table, kBlocks, piece.place / params_.query.heads);
    if (lane_index() != 0) return true;

    const TiledSequence& sequence = params_.table.at<Config.ragged>(entry);
    record.band = sequence.band;
    record.index = sequence.index;
    record.first_key = sequence.first_key;
    record.level_key = sequence.level_key;
    ptx::keep_order();
    const int heads = params_.query.heads.value(), key_heads = params_.key_heads.value();
    const int cached_heads = min(params_.cached_keys / max(sequence.band.keys, 1), key_heads);
    const auto [head, block] =
        longest_first(piece.place - sequence.before[kBlocks] * heads, heads,
                      sequence.sizes[kBlocks], max(cached_heads * params_.group_size.value(), 1));
    const int key_head = head / params_.group_size;
    record.block = {sequence.batch * heads + head,
                    sequence.first_query + block * Config.block_queries() + piece.first_query,
                    piece.queries};
    record.key_head = sequence.batch * key_heads + key_head;
    record.quantized_head = entry * key_heads + key_head;
    record.first_slot = sequence.first(kTiles, key_heads, key_head);
    record.first_seen = params_.seen.first(sequence, key_head);
    record.mask_slice = params_.summary.slice(sequence.batch, head);
    return true;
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
      const u32 tasks = tile < tiles().end ? survey(job, tile) : 0;
#pragma unroll 1
      for (u32 live = __ballot_sync(kAllLanes, tasks != 0); live != 0; live &= live - 1) {
        const int owner = __ffs(live) - 1;
        const u32 owned = __shfl_sync(kAllLanes, tasks, owner);
        const u32 unlike = live & __ballot_sync(kAllLanes, tasks != owned);
        load(job, first + owner, owned, __popc(live & (unlike - 1) & ~unlike));
      }
    }
  }

  FOVEAL_DEVICE KeyBits seen_keys(ScoutedJob job, int tile) const {
    if constexpr (Config.with_seen) return params_.seen.bits[job.record->first_seen + tile];
    return KeyBits::below(job.band().keys - tile * kTileKeys);
  }

  /// Notice::tasks.
  FOVEAL_DEVICE u32 survey(ScoutedJob job, int tile) const {
    const KeyBits seen = seen_keys(job, tile);
    if (!seen.any()) return 0;
    const u32 least = seen.all() ? Task::kLive : Task::kLive | Task::kCut | Task::kUnseenKeys;
    u32 tasks = 0;
#pragma unroll 1
    for (int consumer = 0; consumer < Config.consumers; ++consumer) {
      const auto rows = Rows<Config>::of(job, consumer);
      const KeyTiles own = rows.key_tiles();
      if (tile < own.begin || tile >= own.end) continue;
      u32 task = own.is_cut(tile) ? least | Task::kCut : least;
      const u32 cover = cover_of(rows, tile);
      if (cover & TileCover::kAlters) task |= Config.mask_rows ? Task::kCut : Task::kMasked;
      if (cover & TileCover::kShows) tasks |= task << 8 * consumer;
    }
    return tasks;
  }

  /// The rows of a packed sequence may straddle two tiles of the summary.
  FOVEAL_DEVICE u32 cover_of(Rows<Config> rows, int tile) const {
    if constexpr (!Config.mask_rows && !Config.mask.present()) return TileCover::kShows;
    ptx::keep_order();
    const auto cover = [&](u32 query) {
      return params_.summary.cover(rows.job.record->mask_slice, query / MaskSummary::kTileQueries,
                                   u32(rows.job.first_key()) / kTileKeys + tile);
    };
    const u32 first = cover(rows.first_query);
    if constexpr (!Config.ragged) return first;
    ptx::keep_order();
    return first | cover(rows.first_query + kWarpgroupQueries - 1);
  }

  FOVEAL_DEVICE void load(ScoutedJob job, int tile, u32 tasks, int alike) {
    const int lane = lane_index();
    const bool unseen = (tasks & kEachConsumer * Task::kUnseenKeys) != 0;
    const bool unclean = unseen && !Config.fp8_values && !Config.dequantizes_values();
    const u32 landed = ptx::shared_address(&board_.landed);
    Notice& notice = board_.notices[keys_.stage()];
    if (lane == 0) {
      rings_.keys.claim(keys_);
      constexpr u32 kAll = KeyBits::kAll;
      notice.seen = unseen ? seen_keys(job, tile) : KeyBits{kAll, kAll, kAll, kAll};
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
