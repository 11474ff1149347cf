// The running softmax of a thread's two rows.
#pragma once

#include "cuda/device/tiled/output.cuh"

namespace foveal::cuda {

/// In 16 bits, as a product's left operand.
template <int Keys>
struct WideWeights {
  u32 words[Keys / 4];

  /// for_each(keep) is for_each_kept().
  template <class ForEach>
  FOVEAL_DEVICE void drop(ForEach for_each) {
    for_each([&](int row, int group, u32 kept) { words[2 * group + row] &= kept; });
  }
};

/// A key's weight is 2^(score - base). A row's base follows its maximum only when it must, so most
/// steps rescale nothing. Each row decides alone: its result never depends on another query.
template <ForwardConfig Config>
class Softmax {
 public:
  /// A new maximum gets the weight 2^kTopExponent. In float16 that keeps a long faint tail out of
  /// the subnormals; bfloat16 has range below, and needs it above, for large values.
  static constexpr int kTopExponent = Config.fp8_values                        ? 0
                                      : Config.half_sums                       ? 3
                                      : Config.weight_type() == DType::float16 ? 7
                                                                               : -8;
  /// Rounding may put a weight half a power of two above it.
  static constexpr int kMaxExponent = kTopExponent + (Config.half_sums ? 2 : 8);

  /// Makes room for the step's largest scores, and calls rescale(factors) if that changes the
  /// weights so far. Hidden scores must be floats.
  template <class Raw, int Keys, class Rescale>
  FOVEAL_DEVICE Scores<float, Keys> observe(const Scores<Raw, Keys>& given, Rescale rescale) {
    Scores<float, Keys> scores = given.as_floats();
    float tops[2];
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float peak = given.peak(row);
      tops[row] = __fmul_rz(kLifted ? peak - kIntegerRounder : peak, scores.scale[row]);
    }
    if constexpr (kLifted) lift_ = kIntegerRounder;
    if (any_lane(stands_out(0, tops[0]) | stands_out(1, tops[1]) | is_huge(0) | is_huge(1) |
                 is_steep(scores.scale))) {
      raise_bases(tops, rescale);
      if constexpr (kLifted) lower(scores);
      if (any_lane(is_huge(0) | is_huge(1))) round_huge_rows(scores);
    }
    return scores;
  }

  /// Calls midway(sums) after half of the weights.
  template <int Keys, class Midway>
  FOVEAL_DEVICE WideWeights<Keys> weigh(const Scores<float, Keys>& scores, Midway midway) {
    WideWeights<Keys> weights;
    FOVEAL_UNROLL
    for (int i = 0; i < scores.kCount; i += 2) {
      if (i == scores.kCount / 2) midway(sums_);
      weights.words[i / 2] = weigh_pair(scores, i);
    }
    return weights;
  }

  /// Elements i and i + 1. Each pair is weighed once.
  template <int Keys>
  FOVEAL_DEVICE u32 weigh_pair(const Scores<float, Keys>& scores, int i) {
    const int row = row_of(i);
    const float base = kLifted ? fmaf(lift_, scores.scale[row], bases_[row]) : bases_[row];
    const float first = ptx::exp2(fmaf(scores.raw[i], scores.scale[row], -base));
    const float second = ptx::exp2(fmaf(scores.raw[i + 1], scores.scale[row], -base));
    sums_[row] += first + second;
    return ptx::pack_pair<Config.weight_type()>(first, second);
  }

  // For a caller that makes the weights itself.
  FOVEAL_DEVICE float base(int row) const { return bases_[row]; }
  FOVEAL_DEVICE void add_mass(int row, float of_whole_row) { sums_[row] += of_whole_row / 4; }

  /// `output` is the weighted sum of the values, over `gain`.
  template <int Count>
  FOVEAL_DEVICE RowResults<Config> finish(const float (&output)[Count], float gain = 1) const {
    RowResults<Config> results;
    float inverses[2];
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float sum = quad_sum(sums_[row]);
      inverses[row] = ptx::reciprocal(sum) * gain;
      results.log2_sums[row] = bases_[row] + __log2f(sum);
      results.bases[row] = bases_[row], results.sums[row] = sum;
    }
    FOVEAL_UNROLL
    for (int i = 0; i < Count; ++i) results.outputs[i] = output[i] * inverses[row_of(i)];
    return results;
  }

 private:
  static constexpr bool kLifted = Config.lifted_scores();

  /// Taking the lift off with the base errs by up to 3/4 of an integer product's last place. That
  /// is nothing beside the rounding of Q and K, but must not make a weight overflow.
  static FOVEAL_DEVICE bool is_steep(const float (&scales)[2]) {
    return kLifted && fmaxf(scales[0], scales[1]) > 0x1p-8F;
  }

  template <int Keys>
  FOVEAL_DEVICE void lower(Scores<float, Keys>& scores) {
    FOVEAL_UNROLL
    for (int i = 0; i < scores.kCount; ++i) scores.raw[i] -= lift_;
    lift_ = 0;
  }

  /// Whether a score needs a new base. Only a base's own key has a weight that 16 bits hold
  /// exactly. So with exact scores, one that outweighs all the thread's earlier keys gets one too.
  FOVEAL_DEVICE bool stands_out(int row, float top) const {
    if constexpr (Config.score_bytes() == 1) return top - bases_[row] > kMaxExponent;
    return top - bases_[row] > fminf(fmaxf(ptx::log2(sums_[row]), kTopExponent), kMaxExponent);
  }

  /// From here on, the rounding of the base is as large as the headroom left in float16.
  FOVEAL_DEVICE bool is_huge(int row) const { return fabsf(bases_[row]) > 0x1p22F; }

  template <class Rescale>
  FOVEAL_DEVICE void raise_bases(const float (&tops)[2], Rescale rescale) {
    float factors[2];
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float top = quad_max(tops[row]);
      const bool moves = Config.score_bytes() == 1 ? stands_out(row, top)
                                                   : any_in_quad(stands_out(row, tops[row]));
      const float base = moves ? top - kTopExponent : bases_[row];
      factors[row] = ptx::exp2(bases_[row] - base);
      bases_[row] = base;
      sums_[row] *= factors[row];
    }
    rescale(factors);
  }

  /// Rounds the scores as their maximum was rounded, which a fused multiply-add would not: towards
  /// zero, so that none overflows.
  template <int Keys>
  FOVEAL_DEVICE void round_huge_rows(Scores<float, Keys>& scores) const {
    float factors[2];
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      factors[row] = is_huge(row) ? scores.scale[row] : 1;
      scores.scale[row] = is_huge(row) ? 1 : scores.scale[row];
    }
    FOVEAL_UNROLL
    for (int i = 0; i < scores.kCount; ++i)
      scores.raw[i] = __fmul_rz(scores.raw[i], factors[row_of(i)]);
  }

  float bases_[2] = {-kFloatMax, -kFloatMax};  // Finite, so that a hidden score weighs 0, not NaN.
  float sums_[2] = {};                         // Of this thread's keys only.
  float lift_ = 0;                             // Of the step's raw scores.
};

}  // namespace foveal::cuda
