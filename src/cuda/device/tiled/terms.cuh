// The hook between Q·K and softmax: bias, additive mask, soft-capping and ALiBi.
#pragma once

#include "cuda/device/softcap.cuh"
#include "cuda/device/tiled/term_tiles.cuh"

namespace foveal::cuda {

/// An object belongs to one consumer thread and one block of queries.
template <ForwardConfig Config>
class Terms {
 public:
  struct Shared {
    alignas(16) u8 staged[larger(Config.staged_bytes(), 16)];
  };

  FOVEAL_DEVICE Terms(Shared& shared, const ForwardParams& params, Rows<Config> rows)
      : params_(params), mask_(shared.staged), bias_(shared.staged) {
    if constexpr (Config.alibi)
      slope_log2_ = kLog2E * rows.of_head(params, params.terms.alibi_slopes, 0);
  }

  /// Before Q·K, so that what is not yet on its way travels meanwhile.
  template <class Step>
  FOVEAL_DEVICE void request(const Step& step) {
    if constexpr (Config.bias.present()) bias_.request(bias_place(step));
    if constexpr (Config.mask.present()) {
      if (step.with_mask()) mask_.request(mask_place(step));
    }
  }

  /// Turns products into floats in units of log2. `shifts` are what they lack, in natural units.
  /// `visible` loses the keys that an early bias hides.
  template <class Raw, class Step>
  FOVEAL_DEVICE Scores<float, Config.step_keys> apply(const Scores<Raw, Config.step_keys>& products,
                                                      Vector<float, 2> shifts, const Step& step,
                                                      Visible& visible) {
    Scores<float, Config.step_keys> scores{.scale = {1, 1}};
    FOVEAL_UNROLL
    for (int i = 0; i < scores.kCount; ++i) {
      const float product = products.raw[i], scale = products.scale[row_of(i)];
      // Unlike the softmax, a cap notices a shift.
      scores.raw[i] = Config.softcap && Config.int8_scores
                          ? fmaf(product, scale, shifts[row_of(i)] * kLog2E)
                          : __fmul_rz(product, scale);
    }
    // Rounding towards zero cannot overflow, so a type's most negative value stays finite.
    const auto add = [&](int i, float term) {
      scores.raw[i] = __fmaf_rz(term, kLog2E, scores.raw[i]);
    };
    if constexpr (Config.early_bias) {
      const float scale = params_.scale.sign * params_.scale.log2;
      bias_.read(bias_place(step), [&](int i, float term) {
        scores.raw[i] = __fmaf_rz(term, scale, scores.raw[i]);
        // Whatever the scale's sign, and whatever the cap would make of it.
        if (term == -infinity()) visible[row_of(i)] &= ~(1U << bit_at(i));
      });
    }
    if constexpr (Config.softcap) cap(scores);
    if constexpr (Config.bias.present() && !Config.early_bias) bias_.read(bias_place(step), add);
    if constexpr (Config.mask.present()) {
      if (step.with_mask()) mask_.read(mask_place(step), add);
    }
    if constexpr (Config.alibi) add_distances(scores, step.rows, step.index);
    return scores;
  }

  /// A tile that was requested ahead may have been skipped.
  FOVEAL_DEVICE void finish() {
    mask_.finish();
    bias_.finish();
  }

 private:
  template <class Step>
  FOVEAL_DEVICE TermPlace<Config> bias_place(const Step& step) const {
    return {params_, params_.terms.bias, Divisor(), Divisor(), step.rows, step.index};
  }

  template <class Step>
  FOVEAL_DEVICE TermPlace<Config> mask_place(const Step& step) const {
    const ScoreTerms& terms = params_.terms;
    return {params_,   terms.mask, terms.mask_block_queries, terms.mask_block_keys,
            step.rows, step.index};
  }

  /// Most tiles have only small scores. A score comes out the same whichever branch its tile takes.
  FOVEAL_DEVICE void cap(Scores<float, Config.step_keys>& scores) const {
    float largest[2] = {};
    ptx::keep_order();
    FOVEAL_UNROLL
    for (int i = 0; i < scores.kCount; ++i)
      largest[i % 2] = fmaxf(largest[i % 2], fabsf(scores.raw[i]));
    const auto apply = [&](auto capped) {
      FOVEAL_UNROLL
      for (int i = 0; i < scores.kCount; ++i) {
        if (i % 16 == 0) ptx::keep_order();
        scores.raw[i] = capped(scores.raw[i]);
      }
    };
    if (any_lane(fmaxf(largest[0], largest[1]) > small_scores_end(params_.cap))) {
      apply([&](float score) { return cap_score(params_.cap, score); });
    } else {
      apply([&](float score) { return cap_small_score(params_.cap, score); });
    }
  }

  FOVEAL_DEVICE void add_distances(Scores<float, Config.step_keys>& scores, Rows<Config> rows,
                                   int step) const {
    const float first =
        step * Config.step_keys + first_column() - rows.query(0) - rows.job.level_key();
    FOVEAL_UNROLL
    for (int i = 0; i < scores.kCount; ++i) {
      const float distance = fabsf(first + (column_of(i) - 8 * row_of(i)));
      scores.raw[i] = __fmaf_rz(distance, -slope_log2_, scores.raw[i]);
    }
  }

  const ForwardParams& params_;
  TermReader<Config.mask> mask_;
  TermReader<Config.bias> bias_;
  float slope_log2_ = 0;
};

}  // namespace foveal::cuda
