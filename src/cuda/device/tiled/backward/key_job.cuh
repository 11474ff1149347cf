// A backward block's work: one tile of keys of one K/V head, and the tiles of queries that see it.
#pragma once

#include "cuda/device/find_sequence.cuh"
#include "cuda/device/ptx/thread.cuh"
#include "cuda/device/tiled/backward/params.hpp"

namespace foveal::cuda {

/// Of a consumer thread's two rows, within the tile of keys.
FOVEAL_DEVICE int key_of_row(int row) {
  return thread_index() / 32 * 16 + lane_index() / 4 + 8 * row;
}

struct QueryTile {
  int head;   ///< Within the batch item.
  int index;  ///< Within the sequence.
  u32 cover;
};

/// Lives in shared memory, since the consumers have no registers to spare.
template <BackwardConfig Config>
struct KeyJob {
  static constexpr int kQueries = Config.tile_queries();

  KeyBits seen;
  Mask band;  ///< Counts keys from the tile's first.
  i64 level_key;
  int sequence, batch, key_head;
  int tile;
  int code_slot;             ///< Of the tile, in QuantizedKeys.
  int first_key;             ///< Of the tile, in the tensor.
  int foreign_keys;          ///< At its start.
  int first_query;           ///< Of the sequence.
  int first_tile, end_tile;  ///< Of queries.
  int first_slot, head_slots;
  Vector<float, kKeyScalesPerTile> key_steps;
  bool upward;  ///< See TileWalk.
  bool exists;  ///< The host launches as many blocks as ragged sequences could need.
  float product_scale, value_scale;    ///< Of FP8 inputs.
  float weight_scale, gradient_scale;  ///< For FP8 sums.

  /// One warp calls this. Early keys come first, since under a causal mask they take longest.
  FOVEAL_DEVICE void find(const BackwardParams& params) {
    const int place = take_place(params);
    const int key_heads = params.key_gradient.heads.value();
    const int entry = find_sequence<Config.call.ragged>(params.table, kTiles, place / key_heads);
    if (lane_index() != 0) return;
    exists = entry < params.table.count;
    if (!exists) return;
    const TiledSequence& whole = params.table.at<Config.call.ragged>(entry);
    const auto [own_head, from_end] =
        longest_first(place - whole.before[kTiles] * key_heads, key_heads, whole.sizes[kTiles],
                      params.cached_heads);
    tile = whole.sizes[kTiles] - 1 - from_end;
    upward = params.triangular && from_end < tile;
    code_slot = whole.first(kTiles, key_heads, own_head) + tile;
    if constexpr (Config.call.int8_scores) {
      key_steps = load<decltype(key_steps)>(params.quantized_keys.scales +
                                            i64(code_slot) * kKeyScalesPerTile);
    }
    if constexpr (Config.call.fp8_scores) {
      product_scale = params.input_scales.of_products();
      value_scale = params.input_scales.of_values();
    }
    if constexpr (Config.fp8_sums) {
      weight_scale = InputScales::rounding(params.input_scales.weights);
      gradient_scale = InputScales::rounding(params.input_scales.score_gradients);
    }
    band = whole.band.from_key(tile * kTileKeys);
    level_key = whole.level_key - tile * kTileKeys;
    sequence = whole.index;
    batch = whole.batch;
    key_head = own_head;
    first_key = whole.first_key + tile * kTileKeys;
    foreign_keys = tile == 0 ? whole.foreign_keys : 0;
    first_query = whole.first_query;
    first_slot = whole.first(kBlocks, params.heads.value(), 0);
    head_slots = whole.sizes[kBlocks];
    first_tile = max(0, -band.diagonal - first_query) / kQueries;
    end_tile = ceil_div(
        clamped(i64(kTileKeys) - band.floor, first_query, band.queries) - first_query, kQueries);
    if constexpr (Config.call.with_seen) {
      seen = params.seen.bits[params.seen.first(whole, own_head) + tile];
      if (!seen.any() && !Config.deterministic) end_tile = first_tile;
    } else {
      seen = KeyBits::below(band.keys);
    }
  }

  /// A deterministic block waits for blocks of earlier places, which must therefore have started.
  static FOVEAL_DEVICE int take_place(const BackwardParams& params) {
    if constexpr (!Config.deterministic) return blockIdx.x;
    u32* ticket = params.slots.turns + params.slots.count * (kBackwardConsumerThreads / 32);
    return uniform(threadIdx.x == 0 ? atomicAdd(ticket, 1) : 0);
  }

  FOVEAL_DEVICE int first_query_of(QueryTile of) const { return first_query + of.index * kQueries; }
  FOVEAL_DEVICE int slot_of(QueryTile of) const {
    return first_slot + of.head * head_slots + of.index;
  }

  /// How many earlier tiles of keys visit this tile of queries.
  FOVEAL_DEVICE u32 turn_at(QueryTile of) const {
    return tile -
           int(max(i64(0), i64(first_query_of(of)) + band.floor + tile * kTileKeys) / kTileKeys);
  }

  /// Whether the band or a bit hides some score.
  FOVEAL_DEVICE bool cuts(QueryTile of) const {
    const int first = first_query_of(of);
    return !seen.all() || first + band.diagonal < kTileKeys - 1 ||
           first + kQueries - 1 + band.floor > 0 ||
           (Config.call.mask_rows && (of.cover & TileCover::kAlters) != 0);
  }
};

/// Through the tiles of queries of a job. Whole warps walk, and all find the same tiles.
///
/// The last queries of every head of the group come first, so that the blocks of a K/V head keep in
/// step and share the cache. Under a causal mask the later half of the keys goes upward instead:
/// such a block starts when an early one has ended, and so meets its neighbours' queries again. In
/// a deterministic call a dead tile still takes its turn.
template <BackwardConfig Config>
class TileWalk {
 public:
  FOVEAL_DEVICE TileWalk(const BackwardParams& params, const KeyJob<Config>& job)
      : params_(params), job_(job), step_(steps()) {}

  /// Says whether there is another tile.
  FOVEAL_DEVICE bool advance() {
#pragma unroll 1
    while (--step_ >= 0) {
      if (!kCovered) return true;
      if (step_ % 32 == 31 || step_ == steps() - 1)
        covers_ = cover_of(tile_at(min(step_, step_ / 32 * 32 + int(lane_index()))));
      if (Config.deterministic || (tile().cover & TileCover::kShows) != 0) return true;
    }
    return false;
  }

  FOVEAL_DEVICE QueryTile tile() const {
    int step = step_;
    ptx::pin(step);  // Otherwise its quotient is kept from tile to tile, in registers.
    QueryTile tile = tile_at(step);
    if constexpr (kCovered) tile.cover = __shfl_sync(kAllLanes, covers_, step_ % 32);
    return tile;
  }

 private:
  static constexpr bool kCovered = Config.call.mask_rows || Config.call.mask.present();

  FOVEAL_DEVICE int steps() const {
    return uniform((job_.end_tile - job_.first_tile) * params_.group_size.value());
  }

  FOVEAL_DEVICE QueryTile tile_at(int step) const {
    const Divisor group = params_.group_size;
    const int round = step / group;
    return {job_.key_head * group.value() + step % group,
            job_.upward ? job_.end_tile - 1 - round : job_.first_tile + round, TileCover::kShows};
  }

  FOVEAL_DEVICE u32 cover_of(QueryTile of) const {
    constexpr int kRows = MaskSummary::kTileQueries;
    const int slice = params_.summary.slice(job_.batch, of.head), first = job_.first_query_of(of);
    u32 cover = 0;
#pragma unroll 1
    for (int rows = first / kRows; rows <= (first + Config.tile_queries() - 1) / kRows; ++rows)
      cover |= params_.summary.cover(slice, rows, job_.first_key / kTileKeys);
    return cover;
  }

  const BackwardParams& params_;
  const KeyJob<Config>& job_;
  int step_;
  u32 covers_ = 0;  // Of 32 steps, one to a lane.
};

}  // namespace foveal::cuda
