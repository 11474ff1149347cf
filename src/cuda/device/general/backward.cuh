// The backward pass for every type, stride and feature, on any GPU: in FP32, without tensor cores.
//
// A tile of any gradient is a sum over a box of the scores [batch, head, query, key]. A block
// recomputes the box's scores a tile at a time, so each sum has one owner and a fixed order.
#pragma once

#include "cuda/device/amax.cuh"
#include "cuda/device/general/scores.cuh"
#include "cuda/device/general/warp_sum.cuh"
#include "cuda/device/ptx/sync.cuh"

namespace foveal::cuda::general {

template <GeneralBackwardConfig Config>
class Backward {
 public:
  /// A warp to a row.
  static FOVEAL_DEVICE void find_row_terms(const GeneralBackwardParams& params) {
    ptx::take_place_in_queue();
    if (params.only_if && *params.only_if == 0) return;
    const GeneralParams& call = params.forward;
    const i64 queries = call.sequences.queries, rows = params.batches * call.heads * queries;
    for (i64 row = i64(blockIdx.x) * kGeneralWarps + threadIdx.x / 32; row < rows;
         row += i64(gridDim.x) * kGeneralWarps) {
      const i64 batch = row / queries / call.heads, head = row / queries % call.heads;
      const i64 query = row % queries;
      float sum = 0;
#pragma unroll 1
      for (int channel = threadIdx.x % 32; channel < call.value_dim; channel += 32) {
        sum +=
            decode(Config.output_gradient, params.output_gradient.at(batch, head, query, channel)) *
            decode(Config.output, call.output.at(batch, head, query, channel));
      }
      sum = warp_sum(sum);
      if (threadIdx.x % 32 != 0) continue;
      if (params.lse_gradient.present) sum -= params.lse_gradient.number(0, batch, head, query);
      params.row_terms[row] = sum;
    }
  }

  static FOVEAL_DEVICE void sum(const GeneralBackwardParams& params) {
    ptx::take_place_in_queue();
    if (params.only_if && *params.only_if == 0) return;
    __shared__ Shared shared;
    for (i64 box = blockIdx.x; box < params.sum.boxes; box += gridDim.x) {
      if (threadIdx.x == 0) shared.box = box_of(params, box);
      __syncthreads();
      Backward(params, shared).sum_box();
      __syncthreads();
    }
  }

 private:
  /// From here on, a log-sum-exp's rounding could move its row's weights by over 4e-6.
  static constexpr float kCoarseLse = 128;

  struct Box {
    i64 begin[4], end[4];
  };

  struct Row {
    ScoreRow scores;
    float lse, term, lse_gradient;
    float correction;  ///< Of the weights.
    float value_scale;
  };

  struct alignas(16) Shared {
    Line scratch[kTile];  ///< Also dO · V, laid out as the weights.
    /// First Q · K, then what each score adds. [query][key] for dK and dV, otherwise [key][query].
    Line weights[kTile];
    Rows<Row> rows;
    Box box;
  };

  static FOVEAL_DEVICE Box box_of(const GeneralBackwardParams& params, i64 index) {
    const GeneralParams& call = params.forward;
    const i64 extents[4] = {params.batches, call.heads, call.sequences.queries,
                            call.sequences.keys};
    Box box;
    FOVEAL_UNROLL
    for (int axis = 3; axis >= 0; --axis) {
      const auto [count, size] = params.sum.cuts[axis];
      box.begin[axis] = index % count * size;
      box.end[axis] = smaller(box.begin[axis] + size, extents[axis]);
      index /= count;
    }
    return box;
  }

  FOVEAL_DEVICE Backward(const GeneralBackwardParams& params, Shared& shared)
      : params_(params), call_(params.forward), shared_(shared) {}

  FOVEAL_DEVICE bool is(SumOf target) const { return params_.sum.target == target; }
  FOVEAL_DEVICE bool by_query() const { return is(SumOf::key) || is(SumOf::value); }
  FOVEAL_DEVICE bool has_channels() const { return by_query() || is(SumOf::query); }
  FOVEAL_DEVICE bool needs_values() const { return !is(SumOf::value) && !is(SumOf::weights); }

  FOVEAL_DEVICE void sum_box() {
    const Box& box = shared_.box;
    for (batch_ = box.begin[0]; batch_ < box.end[0]; ++batch_) {
      for (head_ = box.begin[1]; head_ < box.end[1]; ++head_) {
        key_head_ = head_ / call_.group_size;
        for (first_query_ = box.begin[2]; first_query_ < box.end[2]; first_query_ += kTile) {
          sum_rows();
        }
      }
    }
    if (is(SumOf::weights)) return store_masses();
    if (!has_channels()) sum_broadcast_axes();
    store_sums();
  }

  FOVEAL_DEVICE void sum_rows() {
    shared_.rows.start(call_.sequences.keys, [&](int i) { return row_at(first_query_ + i); });
    const int begin = larger<int>(shared_.box.begin[3], shared_.rows.key_begin / kTile * kTile);
    const int end = smaller<int>(shared_.box.end[3], shared_.rows.key_end);
    for (first_key_ = begin; first_key_ < end; first_key_ += kTile) {
      multiply_tokens(queries(early_scale(call_.terms)), keys(call_.key, call_.dim),
                      shared_.scratch, shared_.weights, by_query());
      if (needs_values()) {
        multiply_tokens(output_gradients(), keys(call_.value, call_.value_dim), shared_.scratch,
                        shared_.scratch, by_query());
      }
      if (is(SumOf::weights)) {
        add_masses();
      } else if (weigh()) {
        accumulate();
      }
    }
    __syncthreads();  // Even with no keys, the rows' range has been read.
  }

  FOVEAL_DEVICE Tokens queries(float factor) const {
    return {call_.query, Config.input, batch_, head_, first_query_, call_.sequences.queries,
            call_.dim,   factor};
  }
  FOVEAL_DEVICE Tokens output_gradients() const {
    return {params_.output_gradient, Config.output_gradient, batch_, head_, first_query_,
            call_.sequences.queries, call_.value_dim};
  }
  FOVEAL_DEVICE Tokens keys(const ElementView& tensor, int channels) const {
    return {tensor, Config.input, batch_, key_head_, first_key_, shared_.rows.key_end, channels};
  }

  FOVEAL_DEVICE Row row_at(int query) const {
    Row row{.scores = score_row(call_, batch_, head_, key_head_, query), .correction = 1};
    if (row.scores.reach.sequence < 0) return row;
    const i64 index = (batch_ * call_.heads + head_) * call_.sequences.queries + query;
    row.lse = call_.lse[index];
    row.term = params_.row_terms[index];
    if (params_.lse_gradient.present)
      row.lse_gradient = params_.lse_gradient.number(0, batch_, head_, query);
    row.value_scale = row.scores.entry(call_.terms.value_scale, key_head_, 1);
    if (is(SumOf::weights)) {
      if (fabsf(row.lse) < kCoarseLse) row.scores.reach.key_end = 0;
    } else if (params_.merged && is_unusable_lse(row.lse) && has_gradient(row, query)) {
      row.correction = infinity() * 0;
    } else if (params_.masses && params_.masses[index].sum > 0) {
      row.lse = params_.masses[index].top;
      row.correction = 1 / params_.masses[index].sum;
    }
    return row;
  }

  FOVEAL_DEVICE bool has_gradient(const Row& row, int query) const {
    bool found = row.lse_gradient != 0;
#pragma unroll 1
    for (int channel = 0; channel < call_.value_dim; ++channel)
      found |= params_.output_gradient.number(batch_, head_, query, channel) != 0;
    return found;
  }

  static FOVEAL_DEVICE RowMass joined(RowMass a, RowMass b) {
    const float top = fmaxf(a.top, b.top);
    return {top, a.sum * expf(a.top - top) + b.sum * expf(b.top - top)};
  }

  /// Four lanes to a row.
  FOVEAL_DEVICE void add_masses() {
    const int index = threadIdx.x / 4;
#pragma unroll 1
    for (int key = threadIdx.x % 4; key < kTile; key += 4) {
      const Score score = score_of(call_.terms, shared_.rows.at[index].scores,
                                   {batch_, head_, first_query_ + index, first_key_ + key},
                                   shared_.weights[key][index]);
      if (score.seen) mass_ = joined(mass_, {score.value, 1});
    }
    __syncthreads();
  }

  FOVEAL_DEVICE void store_masses() {
    FOVEAL_UNROLL
    for (int lanes = 1; lanes < 4; lanes *= 2) {
      mass_ = joined(mass_, {__shfl_xor_sync(kAllLanes, mass_.top, lanes),
                             __shfl_xor_sync(kAllLanes, mass_.sum, lanes)});
    }
    const i64(&begin)[4] = shared_.box.begin;
    const i64 query = begin[2] + threadIdx.x / 4;
    if (threadIdx.x % 4 != 0 || query >= call_.sequences.queries) return;
    const float sink =
        shared_.rows.at[threadIdx.x / 4].scores.entry(call_.terms.sinks, begin[1], -infinity());
    params_.masses[(begin[0] * call_.heads + begin[1]) * call_.sequences.queries + query] =
        mass_.sum > 0 ? joined(mass_, {sink, 1}) : mass_;
  }

  /// Four lanes to a row. Returns whether any row sees a key of the tile.
  FOVEAL_DEVICE bool weigh() {
    const int index = threadIdx.x / 4;
    const Row& row = shared_.rows.at[index];
    const bool drops = call_.dropout.present();
    const DropoutGenerator generator = drops ? call_.dropout.generator() : DropoutGenerator{};
    bool seen = false;
#pragma unroll 1
    for (int key = threadIdx.x % 4; key < kTile; key += 4) {
      const int line = by_query() ? index : key, column = by_query() ? key : index;
      float& cell = shared_.weights[line][column];
      const ScorePlace place{batch_, head_, first_query_ + index, first_key_ + key};
      const Score score = score_of(call_.terms, row.scores, place, cell);
      seen |= score.seen;
      if (score.seen) {
        const float gain = drops ? dropout_gain(call_, generator, place) : 1;
        cell = share_of(row, score, gain * row.value_scale, shared_.scratch[line][column]);
      } else {
        cell = float_from_bits(kHiddenWeight);
      }
    }
    return __syncthreads_or(seen);
  }

  /// What a score adds to the sum. `gain` lies between its weight and the stored V, and
  /// `value_product` is dO · V if needs_values().
  FOVEAL_DEVICE float share_of(const Row& row, const Score& score, float gain,
                               float value_product) const {
    // Another kernel may have found the log-sum-exp, from huge scores that it rounded differently.
    const float weight = expf(smaller(score.value - row.lse, 0.0F)) * row.correction;
    if (is(SumOf::value)) return weight * gain;
    float excess = fmaf(gain, value_product, -row.term);
    if (call_.dropout.present() && weight > certain_weight(Config.output))
      excess = fmaf(excess, 0, row.lse_gradient);  // Keeps a NaN.
    const float gradient = weight * excess;
    if (is(SumOf::late_term)) return gradient;
    if (params_.score_amax && is(SumOf::query))
      raise_amax(params_.score_amax, fabsf(gradient * score.cap_slope));
    const float factor =
        is(SumOf::early_term) ? call_.terms.scale : row.scores.factor * early_scale(call_.terms);
    return gradient * score.cap_slope * factor;
  }

  FOVEAL_DEVICE void accumulate() {
    if (!has_channels()) {
      Patch part;
      get_columns(part, shared_.weights);
      add(sums_[0], part);
      __syncthreads();
      return;
    }
    const Tokens tokens = is(SumOf::value) ? output_gradients()
                          : is(SumOf::key) ? queries(1)
                                           : keys(call_.key, call_.dim);
#pragma unroll 1
    for (int first = 0; first < tokens.channels; first += kTile) {
      Patch part = {};
      multiply_weights(part, shared_.weights, tokens, first, shared_.scratch);
      FOVEAL_UNROLL
      for (int i = 0; i < Config.tiles; ++i) {
        if (first == i * kTile) add(sums_[i], part);
      }
      __syncthreads();
    }
  }

  /// Where the result has one query or one key, gathers the tile's into its first.
  FOVEAL_DEVICE void sum_broadcast_axes() {
    const auto gather = [&](bool wanted, auto cell) {
      if (wanted && threadIdx.x < kTile) {
        float sum = 0;
#pragma unroll 4
        for (int i = 0; i < kTile; ++i) sum += *cell(i);
        *cell(0) = sum;
      }
      __syncthreads();
    };
    put_columns(sums_[0], shared_.weights);
    __syncthreads();
    gather(params_.sum.columns == 1, [&](int key) { return &shared_.weights[key][threadIdx.x]; });
    gather(params_.sum.rows == 1, [&](int query) { return &shared_.weights[threadIdx.x][query]; });
    get_columns(sums_[0], shared_.weights);
  }

  FOVEAL_DEVICE void store_sums() const {
    const GeneralSum& sum = params_.sum;
    const i64(&begin)[4] = shared_.box.begin;
    const Tokens tokens{sum.result,
                        sum.result.dtype,
                        begin[0],
                        begin[1] / sum.cuts[1].size,
                        int(begin[by_query() ? 3 : 2]),
                        sum.rows,
                        sum.columns};
    tokens.write(has_channels() ? 0 : begin[3], sums_[0]);
    if (!has_channels()) return;
    FOVEAL_UNROLL
    for (int i = 1; i < Config.tiles; ++i) tokens.write(i * kTile, sums_[i]);
  }

  const GeneralBackwardParams& params_;
  const GeneralParams& call_;
  Shared& shared_;
  i64 batch_, head_, key_head_;
  int first_query_, first_key_;
  RowMass mass_{-kFloatMax, 0};
  Patch sums_[Config.tiles] = {};
};

}  // namespace foveal::cuda::general
