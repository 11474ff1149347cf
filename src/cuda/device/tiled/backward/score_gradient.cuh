// From a tile's products to its weights and its dS. The tile is transposed: a thread's rows are two
// keys, and its columns are queries.
#pragma once

#include "cuda/device/codes.cuh"
#include "cuda/device/ptx/global.cuh"
#include "cuda/device/softcap.cuh"
#include "cuda/device/tiled/backward/key_job.cuh"
#include "cuda/device/tiled/rows.cuh"

namespace foveal::cuda {

template <BackwardConfig Config>
class ScoreGradient {
 public:
  static constexpr int kQueries = Config.tile_queries();
  static constexpr int kCount = kQueries / 2;

  static constexpr int kWords = kCount * Config.operand_bytes() / 4;

  /// As a product's left operand.
  struct Operands {
    u32 weights[kWords], gradients[kWords];
  };

  /// `row_terms` are as in SlotArrays. This work needs no product, so it hides behind them.
  FOVEAL_DEVICE ScoreGradient(const BackwardParams& params, const KeyJob<Config>& job,
                              QueryTile tile, const float* row_terms)
      : params_(params),
        job_(job),
        tile_(tile),
        row_terms_(row_terms + first_column()),
        cut_(job.cuts(tile)) {
    if (cut_) find_visible();
    if constexpr (kCall.dropout) find_kept();
  }

  /// Needs only Q·K. With terms it only converts, since a cap's slope would need registers too.
  template <class Raw>
  FOVEAL_DEVICE void begin(const Raw (&raw)[kCount], float (&products)[kCount]) const {
    FOVEAL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      products[i] = raw[i];
      if constexpr (!kCall.with_terms())
        products[i] = ptx::exp2(fmaf(products[i], scale_log2(i), -row_term(kLseLog2, i)));
    }
    if constexpr (!kCall.with_terms()) {
      if (!cut_) return;
      FOVEAL_UNROLL
      for (int i = 0; i < kCount; ++i) products[i] = has(visible_, i) ? products[i] : 0;
    }
  }

  /// `changes` are dO·V. `amax` rises to the largest |dS|, if the call asks for that.
  FOVEAL_DEVICE Operands finish(const float (&products)[kCount], const float (&changes)[kCount],
                                float& amax) const {
    const float gain =
        (kCall.dropout ? params_.dropout.gain : 1) * (kCall.fp8_scores ? job_.value_scale : 1);
    const float slope_log2 =
        kCall.alibi ? kLog2E * params_.terms.alibi_slopes.of_head(job_.sequence, tile_.head, 0) : 0;
    Operands operands;
    FOVEAL_UNROLL
    for (int word = 0; word < kWords; ++word) {
      if (word * kPerWord % (kCall.with_terms() ? 8 : 16) == 0 && word > 0) ptx::keep_order();
      float weights[kPerWord], gradients[kPerWord];
      FOVEAL_UNROLL
      for (int part = 0; part < kPerWord; ++part) {
        const int i = element_of(word, part);
        const bool kept = !kCall.dropout || has(kept_, i);
        const float change = kCall.dropout || kCall.fp8_scores ? changes[i] * gain : changes[i];
        const float excess = (kept ? change : 0) - row_term(kGradientMean, i);
        if constexpr (kCall.with_terms()) {
          through_terms(i, products[i], excess, slope_log2, weights[part], gradients[part]);
        } else {
          weights[part] = products[i];
          gradients[part] = products[i] * settled(i, products[i], excess);
        }
        if constexpr (Config.score_amax) amax = fmaxf(amax, fabsf(gradients[part]));
        if (!kept) weights[part] = 0;
        if constexpr (Config.fp8_sums)
          weights[part] *= job_.weight_scale, gradients[part] *= job_.gradient_scale;
      }
      operands.weights[word] = encode_word<Config.weight_type()>(weights);
      operands.gradients[word] = encode_word<Config.score_gradient_type()>(gradients);
    }
    return operands;
  }

 private:
  static constexpr ForwardConfig kCall = Config.call;

  static constexpr int kPerWord = kCount / kWords;

  /// A word of FP8 has four queries of one key, in the order of operand_key().
  static FOVEAL_DEVICE constexpr int element_of(int word, int part) {
    return Config.fp8_sums ? element_at(word % 2, word / 2 * 4 + part) : 2 * word + part;
  }

  static FOVEAL_DEVICE bool has(const Visible& bits, int i) {
    return (bits[row_of(i)] >> bit_at(i) & 1) != 0;
  }

  FOVEAL_DEVICE float row_term(RowTerm kind, int i) const {
    return load<Vector<float, 2>>(row_terms_ + kind * kQueries + i / 4 * 8)[i % 2];
  }

  /// See certain_weight(). The product with 0 keeps a NaN.
  FOVEAL_DEVICE float settled(int i, float weight, float excess) const {
    if (!kCall.dropout || !(weight > certain_weight(kCall.output))) return excess;
    return fmaf(excess, 0, row_term(Config.lse_gradient_term(), i));
  }

  /// A thread's two keys share a step.
  FOVEAL_DEVICE float scale_log2(int i) const {
    if constexpr (kCall.int8_scores)
      return product_scale(row_term(kStepLog2, i),
                           job_.key_steps[KeyBits::word_of(threadIdx.x / 4)]);
    return kCall.fp8_scores ? params_.scale_log2 * job_.product_scale : params_.scale_log2;
  }

  FOVEAL_DEVICE void find_visible() {
    const Mask band = job_.band;
    const int first = job_.first_query_of(tile_), word = lane_index() % 4;
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const int key = key_of_row(row);
      const int begin = key - band.diagonal - first;
      const int end = clamped(i64(key) + 1 - band.floor, first, band.queries) - first;
      visible_[row] = job_.seen.has(key) ? KeyBits::word_between(word, begin, end) : 0;
    }
    if constexpr (kCall.mask_rows) {
      if ((tile_.cover & TileCover::kAlters) == 0) return;
      const MaskSummary& summary = params_.summary;
      const int key = key_of_row(0);
      const u32* words =
          summary.bits(summary.slice(job_.batch, tile_.head), 0, job_.first_key / kTileKeys).words +
          KeyBits::word_of(key);
      u32 shown[2] = {};
#pragma unroll 8
      for (int bit = 0; bit < kCount / 2; ++bit) {
        const int row = summary.row_of(first + KeyBits::key_at(word, bit));
        const u32 keys = words[i64(row) * KeyBits::kWords] >> KeyBits::bit_of(key);
        shown[0] |= (keys & 1) << bit;
        shown[1] |= (keys >> KeyBits::bit_of(8) & 1) << bit;
      }
      visible_ = {visible_[0] & shown[0], visible_[1] & shown[1]};
    }
  }

  /// Draws as the forward pass does, and transposes. A warp's keys are half of a run.
  FOVEAL_DEVICE void find_kept() {
    const DropoutGenerator generator = params_.dropout.generator();
    const u32 head = job_.batch * params_.heads.value() + tile_.head;
    const int first_key = job_.first_key + thread_index() / 32 * 16;
    const int first_query = job_.first_query_of(tile_) + lane_index() / 4;
    const bool upper = first_key % DropoutGenerator::kRunKeys != 0;
#pragma unroll 2
    for (int run = 0; run < kQueries / 8; ++run) {
      const auto draw = generator.draw(head, first_query + 8 * run,
                                       DropoutGenerator::draw_of(first_key + first_column()));
      FOVEAL_UNROLL
      for (int row = 0; row < 2; ++row) {
        const u32 word = ptx::transpose_matrix(upper ? draw.words[2 + row] : draw.words[row]);
        kept_[row] |= (generator.keeps(word, 0) + 2 * generator.keeps(word, 1)) << 2 * run;
      }
    }
  }

  /// Rounds as Terms does, so that the weights agree with the log-sum-exp.
  FOVEAL_DEVICE void through_terms(int i, float product, float excess, float slope_log2,
                                   float& weight, float& gradient) const {
    const ScoreTerms& terms = params_.terms;
    const int column = job_.first_query_of(tile_) + first_column() + column_of(i);
    const int query = min(column, job_.band.queries - 1), own_key = key_of_row(row_of(i));
    const int key = min(job_.first_key + own_key, params_.keys - 1);
    bool visible = column == query && has(visible_, i);
    float score = __fmul_rz(product, scale_log2(i)), bias = 0, steepness = 1;
    if constexpr (kCall.softcap && kCall.int8_scores)
      score = fmaf(product, scale_log2(i), row_term(kShiftLog2, i));
    if constexpr (kCall.bias.present())
      bias = load_number<kCall.bias.dtype>(terms.bias.at(job_.batch, tile_.head, query, key));
    if constexpr (kCall.early_bias) {
      score = __fmaf_rz(bias, params_.scale_log2, score);
      visible &= bias != -infinity();
    }
    if constexpr (kCall.softcap) {
      score = cap_score(params_.cap, score);
      const float tanh = score * params_.cap.inverse;
      steepness = fmaf(tanh, -tanh, 1);
    }
    if constexpr (kCall.bias.present() && !kCall.early_bias) score = __fmaf_rz(bias, kLog2E, score);
    if constexpr (kCall.mask.present()) {
      const u8* element = terms.mask.at(job_.batch, tile_.head, query / terms.mask_block_queries,
                                        key / terms.mask_block_keys);
      score = __fmaf_rz(load_number<kCall.mask.dtype>(element), kLog2E, score);
    }
    if constexpr (kCall.alibi)
      score = __fmaf_rz(fabsf(float(own_key - query - job_.level_key)), -slope_log2, score);

    visible &= score != -infinity();
    // The log-sum-exp of a row of most negative numbers may have been rounded to below them.
    weight = visible ? ptx::exp2(ptx::min_or_nan(score - row_term(kLseLog2, i), 0)) : 0;
    excess = settled(i, weight, excess);
    gradient = visible ? weight * excess * steepness : 0;
    const auto add_to = [&](const ElementView& tensor, float value) {
      if (visible) ptx::add_to(tensor.at(job_.batch, tile_.head, query, key), value);
    };
    if constexpr (Config.mask_gradient) add_to(params_.mask_gradient, weight * excess);
    if constexpr (Config.bias_gradient)
      add_to(params_.bias_gradient, kCall.early_bias ? gradient * terms.scale : weight * excess);
  }

  const BackwardParams& params_;
  const KeyJob<Config>& job_;
  QueryTile tile_;
  const float* row_terms_;
  bool cut_;
  Visible visible_{KeyBits::kAll, KeyBits::kAll};
  Visible kept_{};
};

}  // namespace foveal::cuda
