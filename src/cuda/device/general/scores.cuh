// The rows of a general kernel's tile.
//
// Each row of a tile has its own range of keys, so a tile may span packed sequences.
#pragma once

#include "cuda/device/general/tiles.cuh"
#include "cuda/device/single_score.cuh"

namespace foveal::cuda::general {

FOVEAL_DEVICE ScoreRow score_row(const GeneralParams& params, i64 batch, i64 head, i64 key_head,
                                 int query) {
  if (query >= params.sequences.queries) return ScoreRow::outside();
  const QueryReach reach = params.sequences.reach_of(batch, query);
  return reach.sequence < 0 ? ScoreRow::outside()
                            : ScoreRow::of(params.terms, reach, head, key_head);
}

/// What dropout multiplies a weight by.
FOVEAL_DEVICE float dropout_gain(const GeneralParams& params, const DropoutGenerator& generator,
                                 const ScorePlace& place) {
  const u32 head = u32(place.batch * params.heads + place.head);
  return generator.keeps(head, place.query, place.key) ? params.dropout.gain : 0;
}

/// A tile's rows in shared memory, and the keys that any of them reaches.
template <class Row>
struct Rows {
  Row at[kTile];
  int key_begin, key_end;

  /// Row i becomes make(i), which has a ScoreRow `scores`. All threads must have passed a barrier
  /// since they read the last rows.
  template <class Make>
  FOVEAL_DEVICE void start(int keys, Make make) {
    if (threadIdx.x == 0) key_begin = keys, key_end = 0;
    __syncthreads();
    if (threadIdx.x < kTile) {
      const Row row = make(threadIdx.x);
      if (const QueryReach& reach = row.scores.reach; reach.key_begin < reach.key_end) {
        atomicMin(&key_begin, reach.key_begin);
        atomicMax(&key_end, reach.key_end);
      }
      at[threadIdx.x] = row;
    }
    __syncthreads();
  }
};

}  // namespace foveal::cuda::general
