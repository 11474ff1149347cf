// Jobs and tiles where the host knows the lengths and no tensor hides a key. The producer and each
// consumer work the same order out for themselves.
#pragma once

#include "cuda/device/hopper/feed.cuh"
#include "cuda/device/tiled/rows.cuh"

namespace foveal::cuda {

template <ForwardConfig Config>
class FixedRoute {
 public:
  struct Shared {
    FOVEAL_DEVICE void initialize() {}
  };

  /// One tile for one consumer. `Edge` says whether the band can cut through it.
  template <bool Edge>
  struct Step {
    static constexpr bool kEdge = Edge;

    Rows<Config> rows;
    int index;
    bool cut = Edge;

    /// Rises by one with each tile of a job.
    FOVEAL_DEVICE int count() const { return index; }
    FOVEAL_DEVICE bool with_mask() const { return false; }
    FOVEAL_DEVICE Visible in_mask() const { return {KeyBits::kAll, KeyBits::kAll}; }
    FOVEAL_DEVICE Visible in_band() const { return rows.in_band(index); }
  };

  /// One warp comes here.
  template <class Loader>
  static FOVEAL_DEVICE void produce(const ForwardParams& params, Shared&, Rings<Config>& rings,
                                    const Loader& loader) {
    if (threadIdx.x % 32 != 0) return;
    ptx::await_earlier_launches();
    Cursor<Config> cursor;
    for (int round = 0; params.schedule.has_block(blockIdx.x, round); ++round) {
      const FixedJob job = job_of(params, round);
      const KeyTiles tiles = tiles_loaded(job);
#pragma unroll 1
      for (int tile = tiles.begin; tile < tiles.end; ++tile) {
        rings.keys.claim(cursor);
        loader.load_keys(job, tile, cursor.stage(), rings.keys.filled(cursor));
        rings.values.claim(cursor);
        loader.load_values(job, tile, cursor.stage(), rings.values.filled(cursor));
        cursor.advance();
      }
    }
    rings.keys.claim(cursor);  // For Feed::look_ahead().
    ptx::barrier_arrive(rings.keys.filled(cursor));
  }

  FOVEAL_DEVICE FixedRoute(const ForwardParams& params, Shared&, Feed<Config>& feed, int consumer)
      : params_(params), feed_(feed), consumer_(consumer), rows_(rows_in(0)) {}

  FOVEAL_DEVICE bool has_job() const { return params_.schedule.has_block(blockIdx.x, round_); }
  /// Without a job, rows that do not exist.
  FOVEAL_DEVICE Rows<Config> rows() const { return rows_; }
  FOVEAL_DEVICE void advance() { rows_ = rows_in(++round_); }
  FOVEAL_DEVICE void prefetch_next() const {
    prefetch_queries<kWarpgroupThreads>(params_, rows_in(round_ + 1));
  }

  /// Calls attend(step) for each tile of the rows, once its keys have arrived.
  template <class Attend>
  FOVEAL_DEVICE void walk(Attend attend) {
    const auto visit = [&](auto step) {
      feed_.catch_up();
      attend(step);
    };
    const auto pass_over = [&] {
      feed_.catch_up();
      feed_.pass_over();
    };
    const auto own = [&] { return rows_.key_tiles(); };
    // No tile has looked ahead to a worker's first.
    if constexpr (Feed<Config>::kWaitsAhead) feed_.await_keys();
    int tile = tiles_loaded(rows_.job).begin;
    if constexpr (Config.sliding) {
#pragma unroll 1
      for (; tile < min(own().begin, own().end); ++tile) pass_over();
    }
    if constexpr (Config.with_terms()) {  // Their code is long, so there is one copy of it.
#pragma unroll 1
      for (; tile < own().end; ++tile) visit(Step<true>{rows_, tile, own().is_cut(tile)});
    } else {
      if constexpr (Config.sliding) {
#pragma unroll 1
        for (; tile < min(own().first_whole, own().end); ++tile) visit(Step<true>{rows_, tile});
      }
#pragma unroll 1
      for (const int whole = uniform(own().whole); tile < whole; ++tile)
        visit(Step<false>{rows_, tile});
#pragma unroll 1
      for (const int end = own().end; tile < end; ++tile) visit(Step<true>{rows_, tile});
    }
#pragma unroll 1
    for (; tile < tiles_loaded(rows_.job).end; ++tile) pass_over();
  }

 private:
  static FOVEAL_DEVICE FixedJob job_of(const ForwardParams& params, int round) {
    return {&params, params.schedule.block(blockIdx.x, round)};
  }

  static FOVEAL_DEVICE KeyTiles tiles_loaded(FixedJob job) {
    return band_of<Config>(job).key_tiles(job.place.first_query, job.place.queries, kTileKeys);
  }

  FOVEAL_DEVICE Rows<Config> rows_in(int round) const {
    const bool exists = params_.schedule.has_block(blockIdx.x, round);
    return Rows<Config>::of(exists ? job_of(params_, round) : FixedJob{&params_, {}}, consumer_);
  }

  const ForwardParams& params_;
  Feed<Config>& feed_;
  int consumer_;
  int round_ = 0;
  Rows<Config> rows_;
};

}  // namespace foveal::cuda
