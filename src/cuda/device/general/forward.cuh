// Forward attention for every type, stride and feature, on any GPU: in FP32, without tensor cores.
//
// Each row of a block has its own range of keys, so a block may span packed sequences.
#pragma once

#include "cuda/device/fragment.cuh"
#include "cuda/device/general/params.hpp"

namespace foveal::cuda {

template <GeneralConfig Config>
class GeneralForward {
 public:
  static FOVEAL_DEVICE void run(const GeneralParams& params) {
    __shared__ Shared shared;
    for (i64 block = blockIdx.x; block < params.blocks; block += gridDim.x) {
      GeneralForward(params, shared, block).attend();
      __syncthreads();
    }
  }

 private:
  static constexpr int kTile = kGeneralTile;
  static constexpr int kSteps = 32;  // Channels of Q·K between two barriers.
  /// Marks a hidden key's weight. A visible key's may underflow to +0, but is never negative.
  static constexpr u32 kHiddenWeight = 0x80000000;

  /// In the products, a thread has 4 rows and 4 columns.
  using Patch = float[4][4];
  using Line = float[kTile + 4];  // The padding spreads a column over the banks.

  struct Row {
    QueryReach reach;
    float factor;  ///< Turns the product into a scaled score.
    float slope;
    float top, sum;
    float rescale;  ///< For the output so far; at the end, for all of it.
  };

  struct alignas(16) Shared {
    Line operands[kTile];  ///< [channel][query] and [channel][key]; then V as [key][channel].
    Line weights[kTile];   ///< [key][query]: first products, then weights.
    Row rows[kTile];
    int key_begin, key_end;
  };

  FOVEAL_DEVICE GeneralForward(const GeneralParams& params, Shared& shared, i64 block)
      : params_(params),
        shared_(shared),
        batch_(block / params.query_blocks / params.heads),
        head_(block / params.query_blocks % params.heads),
        key_head_(head_ / params.group_size),
        // Last queries first: under a causal mask they take longest.
        first_query_((params.query_blocks - 1 - block % params.query_blocks) * kTile) {}

  FOVEAL_DEVICE void attend() {
    start_rows();
    Patch output[Config.value_tiles] = {};
    for (int first_key = shared_.key_begin; first_key < shared_.key_end; first_key += kTile) {
      multiply_keys(first_key);
      if (!weigh(first_key)) continue;
      FOVEAL_UNROLL
      for (int i = 0; i < Config.value_tiles; ++i) accumulate(first_key, i * kTile, output[i]);
    }
    finish_rows();
    FOVEAL_UNROLL
    for (int i = 0; i < Config.value_tiles; ++i) store_output(i * kTile, output[i]);
  }

  static FOVEAL_DEVICE int patch_row() { return threadIdx.x / 16 * 4; }
  static FOVEAL_DEVICE int patch_column() { return threadIdx.x % 16 * 4; }

  /// Q takes a small scale's power of two first, so that no product overflows before its score
  /// does.
  FOVEAL_DEVICE float early_scale() const {
    const float power = float_from_bits(bits_of(params_.terms.scale) & 0x7F800000);
    return fminf(fmaxf(power, kSmallestNormal), 1);
  }

  FOVEAL_DEVICE void start_rows() {
    if (threadIdx.x == 0) shared_.key_begin = params_.sequences.keys, shared_.key_end = 0;
    __syncthreads();
    if (threadIdx.x < kTile) {
      const ScoreTerms& terms = params_.terms;
      const int query = first_query_ + threadIdx.x;
      // The top is finite, so that a hidden score weighs 0, not NaN.
      Row row{.reach = {-1, 0, 0, 0}, .top = -kFloatMax};
      if (query < params_.sequences.queries) row.reach = params_.sequences.reach_of(batch_, query);
      if (const i64 sequence = row.reach.sequence; sequence >= 0) {
        row.factor = terms.scale / early_scale() * terms.query_scale.of_head(sequence, head_, 1) *
                     terms.key_scale.of_head(sequence, key_head_, 1);
        row.slope = terms.alibi_slopes.of_head(sequence, head_, 0);
        const float sink = terms.sinks.of_head(sequence, head_, -infinity());
        row.top = fmaxf(row.top, sink);
        row.sum = expf(sink - row.top);
      }
      if (row.reach.key_begin < row.reach.key_end) {
        atomicMin(&shared_.key_begin, row.reach.key_begin);
        atomicMax(&shared_.key_end, row.reach.key_end);
      }
      shared_.rows[threadIdx.x] = row;
    }
    __syncthreads();
  }

  /// Calls keep(token, channel, value) for a tile's tokens and `Channels` of their channels, both
  /// counted within the tile. What lies past an end is 0.
  template <int Channels, class Keep>
  FOVEAL_DEVICE void read_tile(const ElementView& tensor, i64 head, int first_token, int end_token,
                               int first_channel, int end_channel, Keep keep) const {
    constexpr int kTokensAtOnce = kGeneralThreads / Channels;
    const int channel = threadIdx.x % Channels;
    const u8* column = tensor.at(batch_, head, first_token, first_channel + channel);
#pragma unroll 8
    for (int token = threadIdx.x / Channels; token < kTile; token += kTokensAtOnce) {
      const bool inside = first_token + token < end_token && first_channel + channel < end_channel;
      keep(token, channel,
           inside ? decode(Config.input, column + token * tensor.stride_bytes[2]) : 0);
    }
  }

  /// sums += left' · right over `Steps` lines. With `SkipHidden`, a hidden weight hides even a NaN.
  template <int Steps, bool SkipHidden = false>
  static FOVEAL_DEVICE void multiply(Patch& sums, const Line* left, const Line* right) {
#pragma unroll 4
    for (int step = 0; step < Steps; ++step) {
      const auto a = load<Vector<float, 4>>(left[step] + patch_row());
      const auto b = load<Vector<float, 4>>(right[step] + patch_column());
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (SkipHidden && bits_of(a[i]) == kHiddenWeight) continue;
        FOVEAL_UNROLL
        for (int j = 0; j < 4; ++j) sums[i][j] = fmaf(a[i], b[j], sums[i][j]);
      }
    }
  }

  FOVEAL_DEVICE void multiply_keys(int first_key) {
    Line* queries = shared_.operands;
    Line* keys = shared_.operands + kSteps;
    Patch products = {};
    for (int first = 0; first < params_.dim; first += kSteps) {
      read_tile<kSteps>(
          params_.query, head_, first_query_, params_.sequences.queries, first, params_.dim,
          [&](int query, int channel, float x) { queries[channel][query] = x * early_scale(); });
      read_tile<kSteps>(params_.key, key_head_, first_key, shared_.key_end, first, params_.dim,
                        [&](int key, int channel, float x) { keys[channel][key] = x; });
      __syncthreads();
      Patch part = {};  // Apart from the rest, so that long rows round less.
      multiply<kSteps>(part, queries, keys);
      FOVEAL_UNROLL
      for (int i = 0; i < 16; ++i) products[i / 4][i % 4] += part[i / 4][i % 4];
      __syncthreads();
    }
    FOVEAL_UNROLL
    for (int j = 0; j < 4; ++j) {
      store(shared_.weights[patch_column() + j] + patch_row(),
            Vector<float, 4>{products[0][j], products[1][j], products[2][j], products[3][j]});
    }
    __syncthreads();
  }

  /// Whether the query sees the key. If so, `score` turns from a product into a score.
  FOVEAL_DEVICE bool apply_terms(const Row& row, int query, int key, float& score) const {
    if (key < row.reach.key_begin || key >= row.reach.key_end) return false;
    const ScoreTerms& terms = params_.terms;
    const ScorePlace place{batch_, head_, query, key};
    const float mask = terms.mask_term(place);
    const float bias = terms.bias_term(place);
    if (mask == -infinity() || bias == -infinity()) return false;
    score *= row.factor;
    if (terms.bias_before_scale) score = add_term(score, terms.scale * bias);
    if (terms.softcap > 0) score = terms.softcap * tanhf(score / terms.softcap);
    if (!terms.bias_before_scale) score = add_term(score, bias);
    score = add_term(add_term(score, mask), -row.slope * fabsf(float(key - row.reach.level_key)));
    return true;
  }

  /// Four lanes to a row. Returns whether any row sees a key of the tile.
  FOVEAL_DEVICE bool weigh(int first_key) {
    const int index = threadIdx.x / 4;
    const Row row = shared_.rows[index];
    u64 seen = 0;
    float top = row.top;
#pragma unroll 1
    for (int key = threadIdx.x % 4; key < kTile; key += 4) {
      float& score = shared_.weights[key][index];
      if (!apply_terms(row, first_query_ + index, first_key + key, score)) continue;
      seen |= u64(1) << key;
      top = fmaxf(top, score);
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
      Row& next = shared_.rows[index];
      next.top = top;
      next.rescale = expf(row.top - top);
      next.sum = row.sum * next.rescale + sum;
    }
    return __syncthreads_or(seen != 0);
  }

  FOVEAL_DEVICE void accumulate(int first_key, int first_channel, Patch& output) {
    bool finite = true;
    read_tile<kTile>(params_.value, key_head_, first_key, shared_.key_end, first_channel,
                     params_.value_dim, [&](int key, int channel, float x) {
                       shared_.operands[key][channel] = x;
                       finite &= is_finite(x);
                     });
    Patch sums = {};
    if (__syncthreads_and(finite)) {
      multiply<kTile>(sums, shared_.weights, shared_.operands);
    } else {
      multiply<kTile, true>(sums, shared_.weights, shared_.operands);
    }
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float rescale = shared_.rows[patch_row() + i].rescale;
      FOVEAL_UNROLL
      for (int j = 0; j < 4; ++j) output[i][j] = fmaf(output[i][j], rescale, sums[i][j]);
    }
    __syncthreads();
  }

  FOVEAL_DEVICE void finish_rows() {
    const int query = first_query_ + threadIdx.x;
    if (threadIdx.x < kTile && query < params_.sequences.queries) {
      Row& row = shared_.rows[threadIdx.x];
      row.rescale =
          row.sum == 0
              ? 0
              : params_.terms.value_scale.of_head(row.reach.sequence, key_head_, 1) / row.sum;
      if (params_.lse) {
        const i64 head = batch_ * params_.heads + head_;
        params_.lse[head * params_.sequences.queries + query] = row.top + logf(row.sum);
      }
    }
    __syncthreads();
  }

  /// The block has read all of its queries by now, so the output may be Q itself.
  FOVEAL_DEVICE void store_output(int first_channel, const Patch& output) const {
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int query = first_query_ + patch_row() + i;
      if (query >= params_.sequences.queries) return;
      FOVEAL_UNROLL
      for (int j = 0; j < 4; ++j) {
        const int channel = first_channel + patch_column() + j;
        if (channel >= params_.value_dim) continue;
        store_element(params_.output.dtype, params_.output.at(batch_, head_, query, channel),
                      output[i][j] * shared_.rows[patch_row() + i].rescale);
      }
    }
  }

  /// Out of line: it is called from up to 128 places.
  static __device__ __noinline__ void store_element(DType dtype, u8* address, float value) {
    encode(dtype, address, value);
  }

  const GeneralParams& params_;
  Shared& shared_;
  i64 batch_, head_, key_head_;
  int first_query_;
};

}  // namespace foveal::cuda
