// Writes a MaskSummary: a thread to a tile where the mask is coarse, or else a warp.
#pragma once

#include "cuda/device/base.cuh"
#include "cuda/device/ptx/copy.cuh"
#include "cuda/device/ptx/sync.cuh"
#include "cuda/device/survey/params.hpp"

namespace foveal::cuda {

template <DType Type>
FOVEAL_DEVICE void summarize_by_thread(const SummaryParams& params) {
  ptx::take_place_in_queue();
  ElementView mask = params.mask;
  mask.dtype = Type;
  for (i64 index = i64(blockIdx.x) * kSurveyThreads + threadIdx.x; index < params.summary.tiles();
       index += i64(gridDim.x) * kSurveyThreads) {
    summarize_tile(params.summary, mask, index);
  }
}

/// A lane reads the keys of its own bit, so a vote makes a word.
template <DType Type>
FOVEAL_DEVICE void summarize_by_warp(const SummaryParams& params) {
  ptx::take_place_in_queue();
  constexpr int kWarps = kSurveyThreads / 32;
  constexpr int kRowsAtOnce = 32 / KeyBits::kWords;
  constexpr bool kWithBits = Type == DType::boolean;
  const MaskSummary& summary = params.summary;
  const int lane = threadIdx.x % 32;
  for (i64 index = i64(blockIdx.x) * kWarps + threadIdx.x / 32; index < summary.tiles();
       index += i64(gridDim.x) * kWarps) {
    const SummaryTile tile(summary, index);
    const u8* columns[KeyBits::kWords];
    FOVEAL_UNROLL
    for (int word = 0; word < KeyBits::kWords; ++word) {
      const int key = tile.key_tile * KeyBits::kKeys + KeyBits::key_at(word, lane);
      columns[word] = tile.row_start(summary, params.mask, 0) +
                      summary.column_of(key) * params.mask.stride_bytes[3];
    }
    if constexpr (kWithBits) {  // Then every row is read.
      for (int row = tile.first_row + lane; row <= tile.last_row; row += 32)
        ptx::prefetch(columns[0] + row * params.mask.stride_bytes[2]);
    }
    u8 cover = 0;
    for (int first = tile.first_row; first <= tile.last_row; first += kRowsAtOnce) {
      u8 covers[32];
      FOVEAL_UNROLL
      for (int i = 0; i < 32; ++i) {
        const int row = min(first + i / KeyBits::kWords, tile.last_row);
        covers[i] =
            TileCover::of(Type, columns[i % KeyBits::kWords] + row * params.mask.stride_bytes[2]);
      }
      u32 own_word = 0;
      FOVEAL_UNROLL
      for (int i = 0; i < 32; ++i) {
        cover |= covers[i];
        if constexpr (kWithBits) {
          const u32 word = __ballot_sync(kAllLanes, covers[i] == TileCover::kShows);
          if (lane == i) own_word = word;
        }
      }
      const int row = first + lane / KeyBits::kWords;
      if (kWithBits && row >= tile.first_own_row && row <= tile.last_row) {
        summary.bits(tile.slice, row, tile.key_tile).words[lane % KeyBits::kWords] = own_word;
      }
      cover = (__any_sync(kAllLanes, cover & TileCover::kShows) ? TileCover::kShows : 0) |
              (__any_sync(kAllLanes, cover & TileCover::kAlters) ? TileCover::kAlters : 0);
      if (!kWithBits && cover == TileCover::kMixed) break;
    }
    if (lane == 0) summary.cover(tile.slice, tile.query_tile, tile.key_tile) = cover;
  }
}

}  // namespace foveal::cuda
