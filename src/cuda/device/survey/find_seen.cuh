// Writes SeenKeys, with one block or several to each tile. It stops once every key is seen, which
// usually takes the first rows that it reads.
#pragma once

#include "cuda/device/base.cuh"
#include "cuda/device/find_sequence.cuh"
#include "cuda/device/ptx/sync.cuh"
#include "cuda/device/survey/params.hpp"

namespace foveal::cuda {

/// A warp takes a tile of queries at a time. A lane has one word of every eighth row.
template <SeenConfig Config>
class SeenSearch {
 public:
  static FOVEAL_DEVICE void run(const SeenParams& params) {
    ptx::take_place_in_queue();
    __shared__ KeyBits found;
    if (blockIdx.x == 0 && threadIdx.x == 0) params.tickets->taken = 0;
    const int parts = kReadsRows ? params.group_size * params.splits : 1;
    const int part = blockIdx.x % parts, place = blockIdx.x / parts;
    const int head = place % params.seen.heads, number = place / params.seen.heads;
    const int entry = find_sequence<Config.ragged>(params.table, kTiles, number);
    if (entry == params.table.count) return;
    const TiledSequence sequence = params.table.at<Config.ragged>(entry);
    const int tile = number - sequence.before[kTiles];

    if (threadIdx.x == 0) found = {};
    __syncthreads();
    SeenSearch search(params, sequence, tile, found);
    const int first_head = head * params.group_size;
    if constexpr (kReadsRows) {
      search.look_through(first_head + part / params.splits, part % params.splits, params.splits);
    } else {
      for (int i = 0; i < params.group_size && search.any_wanted(KeyBits::kAll); ++i)
        search.look_through(first_head + i, 0, 1);
    }
    __syncthreads();
    KeyBits* results = kReadsRows ? params.parts : params.seen.bits;
    if (threadIdx.x == 0)
      results[i64(params.seen.first(sequence, head) + tile) * parts + part] = found;
  }

  static FOVEAL_DEVICE void join(const SeenParams& params) {
    ptx::take_place_in_queue();
    const i64 tile = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / KeyBits::kWords;
    if (tile >= params.tiles) return;
    const int parts = params.group_size * params.splits;
    u32 seen = 0;
    for (int part = 0; part < parts; ++part)
      seen |= params.parts[tile * parts + part].words[word()];
    params.seen.bits[tile].words[word()] = seen;
  }

 private:
  static constexpr int kRows = MaskSummary::kTileQueries;
  static constexpr bool kReadsBits = Config.mask_reading == Reading::summary_bits;
  static constexpr bool kReadsRows =
      Config.mask_reading == Reading::every_row || Config.bias_reading == Reading::every_row;

  FOVEAL_DEVICE SeenSearch(const SeenParams& params, const TiledSequence& sequence, int tile,
                           KeyBits& found)
      : params_(params),
        band_(sequence.band.from_key(tile * KeyBits::kKeys)),
        batch_(sequence.batch),
        first_key_(sequence.first_key + tile * KeyBits::kKeys),
        first_query_(max(sequence.first_query, -band_.diagonal)),
        end_query_(int(min(i64(band_.queries), i64(KeyBits::kKeys) - band_.floor))),
        found_(found.words[word()]),
        wanted_(KeyBits::word_between(word(), tile == 0 ? sequence.foreign_keys : 0, band_.keys)) {}

  static FOVEAL_DEVICE int word() { return threadIdx.x % KeyBits::kWords; }

  FOVEAL_DEVICE bool any_wanted(u32 keys) const { return __any_sync(kAllLanes, wanted_ & keys); }

  FOVEAL_DEVICE void look_through(int head, int split, int splits) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 * splits + split,
              warps = blockDim.x / 32 * splits;
    const u32 allowed = shown<Reading::one_row>(head, 0, wanted_);
    // The band shows each of its keys to some row.
    if constexpr (!kReadsRows && !kReadsBits) return share(allowed);

    const MaskSummary& summary = params_.summary;
    const int slice = summary.slice(batch_, head), key_tile = first_key_ / KeyBits::kKeys;
    const int first_tile = first_query_ / kRows;
    for (int top = (end_query_ - 1) / kRows - warp; top >= first_tile; top -= 32 * warps) {
      const int own_tile = top - lane * warps;
      const bool live =
          own_tile >= first_tile &&
          (!summary.data || (summary.cover(slice, own_tile, key_tile) & TileCover::kShows) != 0);
      for (u32 lanes = __ballot_sync(kAllLanes, live); lanes != 0; lanes &= lanes - 1) {
        const int first = (top - (__ffs(lanes) - 1) * warps) * kRows + lane / KeyBits::kWords;
        const auto candidates = [&](int query) -> u32 {
          const u32 band =
              KeyBits::word_between(word(), band_.key_begin(query), band_.key_end(query));
          const u32 bits = kReadsBits
                               ? summary.bits(slice, summary.row_of(query), key_tile).words[word()]
                               : KeyBits::kAll;
          return query >= first_query_ && query < end_query_ ? wanted_ & allowed & band & bits : 0;
        };
        if constexpr (kReadsRows) {
#pragma unroll 1
          for (int query = first + kRows - 8; query >= first; query -= 8) {
            share(shown<Reading::every_row>(head, query, candidates(query)));
            if (!any_wanted(allowed)) return;
          }
        } else {
          u32 seen = 0;
          FOVEAL_UNROLL
          for (int row = 0; row < kRows; row += 8) seen |= candidates(first + row);
          share(seen);
          if (!any_wanted(allowed)) return;
        }
      }
    }
  }

  /// Trades what this lane saw for what the block has seen.
  FOVEAL_DEVICE void share(u32 seen) {
    FOVEAL_UNROLL
    for (int lanes = KeyBits::kWords; lanes < 32; lanes *= 2)
      seen |= __shfl_xor_sync(kAllLanes, seen, lanes);
    if (threadIdx.x % 32 < KeyBits::kWords) seen |= atomicOr(&found_, seen);
    wanted_ &= ~__shfl_sync(kAllLanes, seen, word());
  }

  /// Those of the keys that no element hides, in the tensors that are read this way.
  template <Reading Way>
  FOVEAL_DEVICE u32 shown(int head, int query, u32 keys) const {
    if (keys == 0) return 0;
    const ScoreTerms& terms = params_.terms;
    const u8* mask = terms.mask.at(batch_, head, query / terms.mask_block_queries, 0);
    const u8* bias = terms.bias.at(batch_, head, query, 0);
    const int last_key = first_key_ + band_.keys - 1;
    u32 result = 0;
#pragma unroll 16
    for (int bit = 0; bit < 32; ++bit) {
      const int key = min(first_key_ + KeyBits::key_at(word(), bit), last_key);
      u32 cover = TileCover::kShows;
      if constexpr (Config.mask_reading == Way) {
        const int column = key / terms.mask_block_keys;
        cover &= TileCover::of(Config.mask, mask + column * terms.mask.stride_bytes[3]);
      }
      if constexpr (Config.bias_reading == Way)
        cover &= TileCover::of(Config.bias, bias + key * terms.bias.stride_bytes[3]);
      result |= cover / TileCover::kShows << bit;
    }
    return result & keys;
  }

  const SeenParams& params_;
  Mask band_;  ///< Counts keys from the tile's first.
  int batch_, first_key_;
  int first_query_, end_query_;  ///< Those whose band meets the tile.
  u32& found_;
  u32 wanted_;  ///< The keys not yet known to be seen.
};

}  // namespace foveal::cuda
