// How the general kernels turn a product of Q and K into a score.
//
// Each row of a tile has its own range of keys, so a tile may span packed sequences.
#pragma once

#include "cuda/device/general/tiles.cuh"

namespace foveal::cuda::general {

/// Q takes a small scale's power of two first, so that no product overflows before its score does.
FOVEAL_DEVICE float early_scale(const ScoreTerms& terms) {
  const float power = float_from_bits(bits_of(terms.scale) & 0x7F800000);
  return fminf(fmaxf(power, kSmallestNormal), 1);
}

/// What all scores of a query share.
struct ScoreRow {
  QueryReach reach;
  float factor;  ///< Turns the product into a scaled score.
  float slope;

  static FOVEAL_DEVICE ScoreRow of(const GeneralParams& params, i64 batch, i64 head, i64 key_head,
                                   int query) {
    constexpr ScoreRow kOutside{.reach = {.sequence = -1}};
    if (query >= params.sequences.queries) return kOutside;
    const QueryReach reach = params.sequences.reach_of(batch, query);
    if (reach.sequence < 0) return kOutside;
    const ScoreTerms& terms = params.terms;
    return {reach,
            terms.scale / early_scale(terms) * terms.query_scale.of_head(reach.sequence, head, 1) *
                terms.key_scale.of_head(reach.sequence, key_head, 1),
            terms.alibi_slopes.of_head(reach.sequence, head, 0)};
  }

  /// Of a [sequences, heads] table.
  FOVEAL_DEVICE float entry(const ElementView& table, i64 head, float if_absent) const {
    return reach.sequence < 0 ? if_absent : table.of_head(reach.sequence, head, if_absent);
  }
};

struct Score {
  bool seen = false;
  float value = 0;
  float cap_slope = 1;  ///< The softcap's derivative.
};

FOVEAL_DEVICE Score score_of(const ScoreTerms& terms, const ScoreRow& row, const ScorePlace& place,
                             float product) {
  if (place.key < row.reach.key_begin || place.key >= row.reach.key_end) return {};
  const float mask = terms.mask_term(place);
  const float bias = terms.bias_term(place);
  if (mask == -infinity() || bias == -infinity()) return {};
  float score = product * row.factor, cap_slope = 1;
  if (terms.bias_before_scale) score = add_term(score, terms.scale * bias);
  if (terms.softcap > 0) {
    const float share = tanhf(score / terms.softcap);
    score = terms.softcap * share;
    cap_slope = fmaf(-share, share, 1);
  }
  if (!terms.bias_before_scale) score = add_term(score, bias);
  const float distance = fabsf(float(place.key - row.reach.level_key));
  return {true, add_term(add_term(score, mask), -row.slope * distance), cap_slope};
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
