// Forward attention for every type, stride and feature, on any GPU: in FP32, without tensor cores.
#pragma once

#include "cuda/device/fragment.cuh"
#include "cuda/device/general/scores.cuh"

namespace foveal::cuda::general {

template <GeneralConfig Config>
class Forward {
 public:
  static FOVEAL_DEVICE void run(const GeneralParams& params) {
    __shared__ Shared shared;
    for (i64 block = blockIdx.x; block < params.blocks; block += gridDim.x) {
      Forward(params, shared, block).attend();
      __syncthreads();
    }
  }

 private:
  struct Row {
    ScoreRow scores;
    float top, sum;
    float rescale;  ///< For the output so far; at the end, for all of it.
  };

  struct alignas(16) Shared {
    Line scratch[kTile];
    Line weights[kTile];  ///< [key][query]: first products, then weights.
    Rows<Row> rows;
  };

  FOVEAL_DEVICE Forward(const GeneralParams& params, Shared& shared, i64 block)
      : params_(params),
        shared_(shared),
        batch_(block / params.query_blocks / params.heads),
        head_(block / params.query_blocks % params.heads),
        key_head_(head_ / params.group_size),
        // Last queries first: under a causal mask they take longest.
        first_query_((params.query_blocks - 1 - block % params.query_blocks) * kTile) {}

  FOVEAL_DEVICE void attend() {
    shared_.rows.start(params_.sequences.keys,
                       [&](int i) { return first_state(first_query_ + i); });
    Patch output[Config.value_tiles] = {};
    for (int row = 0; row < (Config.cached ? kTile : 1); ++row) {
      if (Config.cached && !turn_to_sequence_of(row)) continue;
      for (int first_key = shared_.rows.key_begin; first_key < shared_.rows.key_end;
           first_key += kTile) {
        multiply_tokens({params_.query, Config.input, batch_, head_, first_query_,
                         params_.sequences.queries, params_.dim, early_scale(params_.terms)},
                        keys_of(params_.key, params_.cache.keys, first_key, params_.dim),
                        shared_.scratch, shared_.weights);
        if (!weigh(first_key)) continue;
        FOVEAL_UNROLL
        for (int i = 0; i < Config.value_tiles; ++i) accumulate(first_key, i * kTile, output[i]);
      }
    }
    finish_rows();
    FOVEAL_UNROLL
    for (int i = 0; i < Config.value_tiles; ++i) store_output(i * kTile, output[i]);
  }

  /// In a cache each sequence has keys of its own, so those of a tile's rows take turns.
  FOVEAL_DEVICE bool turn_to_sequence_of(int row) {
    const auto sequence_of = [&](int i) { return shared_.rows.at[i].scores.reach.sequence; };
    sequence_ = sequence_of(row);
    bool first = sequence_ >= 0;
    for (int i = row - 1; first && i >= 0; --i) first = sequence_of(i) != sequence_;
    return first;
  }

  FOVEAL_DEVICE auto keys_of(const ElementView& tensor, const StoredTokens& stored, int first_key,
                             int channels) const {
    const int end = shared_.rows.key_end;
    if constexpr (Config.cached) {
      const KeyPlaces& places = params_.cache.places;
      return CachedTokens{places, stored,  places.row_of(sequence_, batch_), key_head_, first_key,
                          end,    channels};
    } else {
      return Tokens{tensor, Config.input, batch_, key_head_, first_key, end, channels};
    }
  }

  FOVEAL_DEVICE Row first_state(int query) const {
    const ScoreRow scores = score_row(params_, batch_, head_, key_head_, query);
    const float sink = scores.entry(params_.terms.sinks, head_, -infinity());
    const float top = fmaxf(-kFloatMax, sink);  // Finite, so that a hidden score weighs 0, not NaN.
    return {scores, top, expf(sink - top)};
  }

  /// Four lanes to a row. Returns whether any row sees a key of the tile.
  FOVEAL_DEVICE bool weigh(int first_key) {
    const int index = threadIdx.x / 4;
    const Row row = shared_.rows.at[index];
    const auto place_of = [&](int key) {
      return ScorePlace{batch_, head_, first_query_ + index, first_key + key};
    };
    u64 seen = 0;
    float top = row.top;
#pragma unroll 1
    for (int key = threadIdx.x % 4; key < kTile; key += 4) {
      float& cell = shared_.weights[key][index];
      const Score score = score_of(params_.terms, row.scores, place_of(key), cell);
      if (!score.seen || (Config.cached && row.scores.reach.sequence != sequence_)) continue;
      cell = score.value;
      seen |= u64(1) << key;
      top = fmaxf(top, score.value);
    }
    top = quad_max(top);
    float sum = 0;
#pragma unroll 4
    for (int key = threadIdx.x % 4; key < kTile; key += 4) {
      float& weight = shared_.weights[key][index];
      weight = seen >> key & 1 ? expf(weight - top) : float_from_bits(kHiddenWeight);
      sum += weight;
    }
    sum = quad_sum(sum);
    __syncwarp();  // The quad has read the row that its first lane now writes.
    if (threadIdx.x % 4 == 0) {
      Row& next = shared_.rows.at[index];
      next.top = top;
      next.rescale = expf(row.top - top);
      next.sum = row.sum * next.rescale + sum;
    }
    if (params_.dropout.present()) {
      const DropoutGenerator generator = params_.dropout.generator();
#pragma unroll 1
      for (int key = threadIdx.x % 4; key < kTile; key += 4) {
        if ((seen >> key & 1) == 0) continue;
        shared_.weights[key][index] *= dropout_gain(params_, generator, place_of(key));
      }
    }
    return __syncthreads_or(seen != 0);
  }

  FOVEAL_DEVICE void accumulate(int first_key, int first_channel, Patch& output) {
    Patch sums = {};
    multiply_weights(sums, shared_.weights,
                     keys_of(params_.value, params_.cache.values, first_key, params_.value_dim),
                     first_channel, shared_.scratch);
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float rescale = shared_.rows.at[patch_row() + i].rescale;
      FOVEAL_UNROLL
      for (int j = 0; j < 4; ++j) output[i][j] = fmaf(output[i][j], rescale, sums[i][j]);
    }
    __syncthreads();
  }

  FOVEAL_DEVICE void finish_rows() {
    const int query = first_query_ + threadIdx.x;
    if (threadIdx.x < kTile) {
      Row& row = shared_.rows.at[threadIdx.x];
      row.rescale =
          row.sum == 0 ? 0 : row.scores.entry(params_.terms.value_scale, key_head_, 1) / row.sum;
      const i64 index = (batch_ * params_.heads + head_) * params_.sequences.queries + query;
      if (query < params_.sequences.queries) {
        if (params_.lse) params_.lse[index] = row.top + logf(row.sum);
        if (params_.peaks) params_.peaks[index] = row.sum == 0 ? 0 : 1 / row.sum;
      }
    }
    __syncthreads();
  }

  /// The block has read all of its queries by now, so the output may be Q itself.
  FOVEAL_DEVICE void store_output(int first_channel, Patch& output) const {
    FOVEAL_UNROLL
    for (int i = 0; i < 16; ++i)
      output[i / 4][i % 4] *= shared_.rows.at[patch_row() + i / 4].rescale;
    const Tokens tokens{params_.output, params_.output.dtype,      batch_,           head_,
                        first_query_,   params_.sequences.queries, params_.value_dim};
    tokens.write(first_channel, output);
  }

  const GeneralParams& params_;
  Shared& shared_;
  i64 batch_, head_, key_head_;
  int first_query_;
  i64 sequence_ = 0;  ///< Whose turn it is.
};

}  // namespace foveal::cuda::general
