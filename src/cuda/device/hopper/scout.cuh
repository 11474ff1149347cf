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
  static constexpr u32 kCut = 2;     ///< Some score is hidden by the band, or by a bit.
  static constexpr u32 kMasked = 4;  ///< An additive mask is not all zero here.
  static constexpr u32 kNewJob = 8;  ///< It has no keys: the next JobRecord is ready.
};

struct Notice {
  KeyBits seen;
  u32 tasks;  ///< A byte for each consumer.
  int tile;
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
    int position = blockIdx.x;
    for (u32 round = 0;; ++round) {
      JobRecord& record = board_.jobs[round % board_.kJobs];
      const bool found = describe(record, position);
      if (lane_index() == 0) {
        rings_.keys.claim(keys_);
        board_.notices[keys_.stage()].tasks = 0x01010101 * Task::kNewJob;
        ptx::barrier_arrive(rings_.keys.filled(keys_));
      }
      keys_.advance();
      __syncwarp();
      if (!found) return;
      load_tiles({&record});
      if (lane_index() == 0) position = gridDim.x + atomicAdd(&params_.tickets->taken, 1);
      position = uniform(position);
    }
  }

 private:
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

    const TiledSequence sequence = params_.table.at<Config.ragged>(entry);
    const int heads = params_.query.heads.value(), key_heads = params_.key_heads.value();
    const int cached_heads = min(params_.cached_keys / max(sequence.band.keys, 1), key_heads);
    const auto [head, block] =
        longest_first(piece.place - sequence.before[kBlocks] * heads, heads,
                      sequence.sizes[kBlocks], max(cached_heads * params_.group_size.value(), 1));
    const int key_head = head / params_.group_size;
    record = {.band = sequence.band,
              .block = {sequence.batch * heads + head,
                        sequence.first_query + block * Config.block_queries() + piece.first_query,
                        piece.queries},
              .key_head = sequence.batch * key_heads + key_head,
              .quantized_head = entry * key_heads + key_head,
              .first_slot = sequence.first(kTiles, key_heads, key_head),
              .index = sequence.index,
              .first_key = sequence.first_key,
              .first_seen = params_.seen.first(sequence, key_head),
              .mask_slice = params_.summary.slice(sequence.batch, head),
              .level_key = sequence.level_key};
    return true;
  }

  FOVEAL_DEVICE void load_tiles(ScoutedJob job) {
#pragma unroll 1
    for (int consumer = 0; consumer < Config.consumers; ++consumer)
      prefetch_queries<32>(params_, Rows<Config>::of(job, consumer));
    const QueryBlock block = job.block();
    const KeyTiles tiles =
        band_of<Config>(job).key_tiles(block.first_query, block.queries, kTileKeys);
#pragma unroll 1
    for (int first = tiles.begin; first < tiles.end; first += 32) {
      const int tile = first + lane_index();
      const Notice notice = tile < tiles.end ? survey(job, tile) : Notice{};
#pragma unroll 1
      for (u32 live = __ballot_sync(kAllLanes, notice.tasks != 0); live != 0; live &= live - 1) {
        load(job, notice, __ffs(live) - 1);
      }
    }
  }

  FOVEAL_DEVICE Notice survey(ScoutedJob job, int tile) const {
    Notice notice{.tile = tile};
    if constexpr (Config.with_seen) {
      notice.seen = params_.seen.bits[job.record->first_seen + tile];
    } else {
      FOVEAL_UNROLL
      for (int word = 0; word < KeyBits::kWords; ++word)
        notice.seen.words[word] = KeyBits::word_below(word, job.band().keys - tile * kTileKeys);
    }
    FOVEAL_UNROLL
    for (int consumer = 0; consumer < Config.consumers; ++consumer) {
      const auto rows = Rows<Config>::of(job, consumer);
      const KeyTiles own = rows.key_tiles();
      const u32 cover = cover_of(rows, tile);
      u32 task = Task::kLive;
      if (own.is_cut(tile) || !notice.seen.all()) task |= Task::kCut;
      if (cover & TileCover::kAlters) task |= Config.mask_rows ? Task::kCut : Task::kMasked;
      const bool live = tile >= own.begin && tile < own.end && (cover & TileCover::kShows);
      if (live && notice.seen.any()) notice.tasks |= task << 8 * consumer;
    }
    return notice;
  }

  /// The rows of a packed sequence may straddle two tiles of the summary.
  FOVEAL_DEVICE u32 cover_of(Rows<Config> rows, int tile) const {
    if constexpr (!Config.mask_rows && !Config.mask.present()) return TileCover::kShows;
    const auto cover = [&](u32 query) {
      return params_.summary.cover(rows.job.record->mask_slice, query / MaskSummary::kTileQueries,
                                   u32(rows.job.first_key()) / kTileKeys + tile);
    };
    if constexpr (!Config.ragged) return cover(rows.first_query);
    return cover(rows.first_query) | cover(rows.first_query + kWarpgroupQueries - 1);
  }

  /// `notice` is that of lane `owner`.
  FOVEAL_DEVICE void load(ScoutedJob job, const Notice& notice, int owner) {
    const bool mine = lane_index() == owner;
    const bool unclean = !Config.fp8_values && __any_sync(kAllLanes, mine && !notice.seen.all());
    const u32 landed = ptx::shared_address(&board_.landed);
    if (mine) {
      rings_.keys.claim(keys_);
      board_.notices[keys_.stage()] = notice;
      loader_.load_keys(job, notice.tile, keys_.stage(), rings_.keys.filled(keys_));
      rings_.values.claim(values_);
      loader_.load_values(job, notice.tile, values_.stage(),
                          unclean ? landed : rings_.values.filled(values_));
    }
    __syncwarp();
    if (unclean) {
      ptx::barrier_wait(landed, landed_parity_);
      landed_parity_ ^= 1;
      loader_.keep_values(values_.stage(), board_.notices[keys_.stage()].seen);
      ptx::fence_async_proxy();
      __syncwarp();
      if (mine) ptx::barrier_arrive(rings_.values.filled(values_));
    }
    keys_.advance();
    values_.advance();
  }

  const ForwardParams& params_;
  NoticeBoard<Config>& board_;
  Rings<Config>& rings_;
  const Loader& loader_;
  Cursor<Config> keys_, values_;
  u32 landed_parity_ = 0;
};

}  // namespace foveal::cuda
