// The policy for softmax and P·V in 16 bits.
#pragma once

#include "cuda/device/hopper/output.cuh"
#include "cuda/device/hopper/panels.cuh"
#include "cuda/device/hopper/shelf.cuh"
#include "cuda/device/ptx/wgmma.cuh"

namespace foveal::cuda {

/// A key's weight is 2^(score - base). A row's base follows its maximum only when it must, so most
/// tiles rescale nothing. Each row decides alone: its result never depends on another query.
template <ForwardConfig Config>
class WideValues {
 public:
  struct alignas(1024) Shared {
    u8 values[Config.stages][Config.value_stage_bytes()];
  };

  struct Weights {
    u32 words[kTileKeys / 4];
  };

  static FOVEAL_DEVICE void load_values(Shared& shared, int stage, const ForwardParams& params,
                                        const Job<Config>& job, int tile, u32 barrier) {
    copy_panels<kTileKeys>(shared.values[stage], params.value_map, place_of(params, job, tile),
                           barrier);
  }

  FOVEAL_DEVICE WideValues(Shared& shared, Shelf<Config> shelf) : shared_(shared), shelf_(shelf) {}

  /// Makes room for the tile's largest scores. Hidden ones must be floats.
  template <bool Edge, class Raw>
  FOVEAL_DEVICE Scores<float> observe(const Scores<Raw>& given, int /*count*/) {
    Scores<float> scores = given.as_floats();
    float tops[2];
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) tops[row] = __fmul_rz(given.peak(row), scores.scale[row]);
    if (any_lane(stands_out(0, tops[0]) | stands_out(1, tops[1]) | is_huge(0) | is_huge(1))) {
      raise_bases(tops);
      if (any_lane(is_huge(0) | is_huge(1))) round_huge_rows(scores);
    }
    return scores;
  }

  /// Calls midway() after half of the weights.
  template <bool Edge, class Midway>
  FOVEAL_DEVICE Weights weigh(const Scores<float>& scores, Midway midway) {
    Weights weights;
    FOVEAL_UNROLL
    for (int i = 0; i < scores.kCount; i += 2) {
      if (i == scores.kCount / 2) {
        // Left free, the assembler holds all 64 exponentials at once, and spills.
        ptx::pin(sums_);
        ptx::keep_order();
        midway();
        // Otherwise the call sinks to the end, which suits only products that fill the tensor
        // cores.
        if constexpr (Config.int8_scores && Config.output_dim() < 128) ptx::keep_order();
      }
      const int row = row_of(i);
      const float first = ptx::exp2(fmaf(scores.raw[i], scores.scale[row], -bases_[row]));
      const float second = ptx::exp2(fmaf(scores.raw[i + 1], scores.scale[row], -bases_[row]));
      sums_[row] += first + second;
      weights.words[i / 2] = ptx::pack_pair<Config.element()>(first, second);
    }
    return weights;
  }

  /// for_each(keep) is for_each_kept().
  template <class ForEach>
  FOVEAL_DEVICE void drop(Weights& weights, ForEach for_each) const {
    for_each([&](int row, int group, u32 kept) { weights.words[2 * group + row] &= kept; });
  }

  FOVEAL_DEVICE void accumulate(Weights weights, int stage, int count) {
    const auto values = ptx::Descriptor::of<kPanelRowBytes>(shared_.values, stage, kPanelBytes);
    ptx::pin(weights.words);
    ptx::pin(output_);
    ptx::wgmma_begin();
    FOVEAL_UNROLL
    for (int key = 0; key < kTileKeys; key += 16) {
      ptx::wgmma_transposed<Config.element(), kOutputs>(output_, weights.words + key / 4,
                                                        values + key * kPanelRowBytes, kPanelBytes);
    }
    ptx::wgmma_finish();
    ptx::pin(output_);
    ptx::pin(weights.words);
    if (u32(count) % kBankTiles == kBankTiles - 1) bank();
  }

  FOVEAL_DEVICE RowResults<Config> finish(const ForwardParams&, Rows<Config>, void*) {
    withdraw();
    RowResults<Config> results;
    float inverses[2];
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float sum = quad_sum(sums_[row]);
      inverses[row] = ptx::reciprocal(sum);
      results.log2_sums[row] = bases_[row] + __log2f(sum);
      if constexpr (Config.peaks) results.bases[row] = bases_[row], results.sums[row] = sum;
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kOutputs; ++i) results.outputs[i] = output_[i] * inverses[row_of(i)];
    return results;
  }

 private:
  static constexpr int kOutputs = Config.output_dim() / 2;
  /// A new maximum gets the weight 2^kTopExponent. In float16 that keeps a long faint tail out of
  /// the subnormals; bfloat16 has range below, and needs it above, for large values.
  static constexpr float kTopExponent = Config.element() == DType::float16 ? 7 : -8;
  static constexpr float kMaxExponent = kTopExponent + 8;

  /// Whether a score needs a new base. Only a base's own key has a weight that 16 bits hold
  /// exactly. So with exact scores, one that outweighs all the thread's earlier keys gets one too.
  FOVEAL_DEVICE bool stands_out(int row, float top) const {
    if constexpr (Config.score_bytes() == 1) return top - bases_[row] > kMaxExponent;
    return top - bases_[row] > fminf(fmaxf(ptx::log2(sums_[row]), kTopExponent), kMaxExponent);
  }

  /// From here on, the rounding of the base is as large as the headroom left in float16.
  FOVEAL_DEVICE bool is_huge(int row) const { return fabsf(bases_[row]) > 0x1p22F; }

  FOVEAL_DEVICE void raise_bases(const float (&tops)[2]) {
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
      bank_factors_[row] *= factors[row];
    }
    scale_rows<kOutputs>(output_, factors);
  }

  /// Rounds the scores as their maximum was rounded, which a fused multiply-add would not: towards
  /// zero, so that none overflows.
  FOVEAL_DEVICE void round_huge_rows(Scores<float>& scores) const {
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

  /// Moves the leading bits of the output to the shelf, without error. The tensor cores
  /// truncate each addition relative to the accumulator, which over 130,000 keys shrinks it by
  /// 0.08%.
  FOVEAL_DEVICE void bank() {
    withdraw();
    const u32 thread = thread_index();
    FOVEAL_UNROLL
    for (int group = 0; group < kOutputs / 8; ++group) {
      Vector<u32, 4> pairs;
      FOVEAL_UNROLL
      for (int i = 8 * group; i < 8 * group + 8; i += 2) {
        u32& pair = pairs[i / 2 % 4];
        pair = ptx::pack_pair<DType::bfloat16>(output_[i], output_[i + 1]);
        output_[i] -= ptx::unpack_pair<DType::bfloat16>(pair, 0);
        output_[i + 1] -= ptx::unpack_pair<DType::bfloat16>(pair, 1);
      }
      shelf_.template at<Vector<u32, 4>>(group, thread) = pairs;
    }
    bank_factors_[0] = bank_factors_[1] = 1;
  }

  FOVEAL_DEVICE void withdraw() {
    // An infinite score makes a factor NaN, whether or not anything is on the shelf.
    if (!(bank_factors_[0] > 0 || bank_factors_[1] > 0)) return;
    const u32 thread = thread_index();
    FOVEAL_UNROLL
    for (int group = 0; group < kOutputs / 8; ++group) {
      shelf_.pace(group);
      const auto banked = shelf_.template at<Channels<DType::bfloat16, 8>>(group, thread);
      FOVEAL_UNROLL
      for (int i = 8 * group; i < 8 * group + 8; ++i) {
        output_[i] = fmaf(banked[i % 8], bank_factors_[row_of(i)], output_[i]);
      }
    }
  }

  Shared& shared_;
  Shelf<Config> shelf_;
  float bank_factors_[2] = {};  // The rescaling since bank(); 0 while nothing is banked.
  float output_[kOutputs] = {};
  float bases_[2] = {-kFloatMax, -kFloatMax};  // Finite, so that a hidden score weighs 0, not NaN.
  float sums_[2] = {};                         // Of this thread's keys only.
};

}  // namespace foveal::cuda
