// The two policies for softmax and P·V. An object belongs to one thread.
//
// The tensor cores sum only one step, 16 channels at a time, and the thread adds that to its totals
// in FP32. So their truncation cannot build up, and their sums may be float16.
#pragma once

#include "cuda/device/mma/loaders.cuh"
#include "cuda/device/tiled/softmax.cuh"
#include "cuda/device/weight_codes.cuh"

namespace foveal::cuda::mma {

/// Each strip's fragment of one step and 16 channels.
template <ForwardConfig Config, DType Type, bool InHalves>
class StepSums {
 public:
  /// right(byte) has the keys from that byte of a row of weights on.
  template <class Weights, class Right>
  FOVEAL_DEVICE StepSums(const Weights (&weights)[Config.strips], Right right) {
    multiply<ProductShape{Type, Config.step_keys * bytes_of(Type), 16, Config.strips}>(
        [&](int strip, int channel) { return words_[strip] + channel / (InHalves ? 4 : 2); },
        [&](int strip, int byte) { return matrices_at(weights[strip].words, byte); },
        [&](int, int byte) { return right(byte); });
  }

  FOVEAL_DEVICE float at(int strip, int i) const {
    if constexpr (InHalves) {
      return ptx::unpack_pair<DType::float16>(words_[strip][i / 2], i % 2);
    } else {
      return words_[strip][i];
    }
  }

 private:
  Select<InHalves, u32, float> words_[Config.strips][InHalves ? 4 : 8] = {};
};

/// Left alone, the assembler starts the sums of all channels at once, and spills.
FOVEAL_DEVICE void bound_registers(int channel) {
  if (channel % 32 == 16) ptx::keep_order();
}

inline constexpr int kFloat16Max = 65504;

/// P·V in 16 bits.
template <ForwardConfig Config>
class WideSteps {
  using Loader = TokenLoader<Config, Operand::values>;
  using StepScores = Scores<float, Config.step_keys>;

 public:
  using Shared = typename Loader::Shared;
  using Weights = WideWeights<Config.step_keys>;

  FOVEAL_DEVICE WideSteps(const ForwardParams& params, ScoutedJob job, Shared& shared, u8* values)
      : values_(params, job, values, shared) {}

  FOVEAL_DEVICE void fetch(Stop<Config> stop) { values_.fetch(stop); }
  FOVEAL_DEVICE void land() { values_.land(); }

  FOVEAL_DEVICE void observe(int strip, StepScores& scores) {
    scores = softmax_[strip].observe(
        scores, [&](const float (&factors)[2]) { scale_rows<kOutputs>(output_[strip], factors); });
  }

  FOVEAL_DEVICE Weights weigh(int strip, const StepScores& scores) {
    return softmax_[strip].weigh(scores, [](float (&)[2]) {});
  }

  template <class ForEach>
  FOVEAL_DEVICE void drop(int /*strip*/, Weights& weights, ForEach for_each) const {
    weights.drop(for_each);
  }

  FOVEAL_DEVICE void accumulate(const Weights (&weights)[Config.strips]) {
    const auto tile = values_.view();
    FOVEAL_UNROLL
    for (int channel = 0; channel < Config.value_dim; channel += 16) {
      bound_registers(channel);
      const StepSums<Config, Config.weight_type(), Config.half_sums> sums(
          weights, [&](int byte) { return tile.as_right_transposed(byte / 2, 2 * channel); });
      Vector<float, 2> gains{1, 1};
      if constexpr (Config.half_values) {
        gains = load<Vector<float, 2>>(&values_.factors()[channel / 8]);
        gains = {gains[0] / kRoom, gains[1] / kRoom};
      }
      FOVEAL_UNROLL
      for (int i = 0; i < 8 * Config.strips; ++i) {
        float& total = output_[i / 8][channel / 2 + i % 8];
        total = fmaf(sums.at(i / 8, i % 8), gains[i % 8 / 4], total);
      }
    }
  }

  FOVEAL_DEVICE RowResults<Config> finish(int strip) const {
    return softmax_[strip].finish(output_[strip], Config.half_values ? kRoom : 1);
  }

 private:
  static constexpr int kOutputs = Config.output_dim() / 2;
  /// Float16's weights are above 1, and the totals of a large V must not overflow for that.
  static constexpr float kRoom = 0x1p15F;

  // No sum of float16 can overflow, even if all weights and values are as large as they can be.
  static_assert(!Config.half_sums ||
                1.5 * (Config.step_keys << Softmax<Config>::kMaxExponent << Loader::kTopExponent) <
                    kFloat16Max);

  Loader values_;
  Softmax<Config> softmax_[Config.strips];
  float output_[Config.strips][kOutputs] = {};
};

/// P·V in E4M3. Each step's weights are measured from its own largest score, so a long tail behind
/// a dominant key keeps its mass.
template <ForwardConfig Config>
class Fp8Steps {
  using StepScores = Scores<float, Config.step_keys>;

 public:
  struct Shared {
    const u8* codes;  ///< Of the job's first tile.
    const ChannelMap* maps;

    FOVEAL_DEVICE void locate(const ForwardParams& params, ScoutedJob job) {
      const QuantizedValues& values = params.quantized_values;
      const HeadPlace place = head_place<Config.staged_values>(params, values.strides, job);
      codes = place.of_tile(values.codes, 0, value_tile_bytes(Config.value_dim));
      maps = place.of_head(values.channels, Config.tile_dim());
    }
  };
  using Weights = CodedWeights<Config.step_keys>;

  FOVEAL_DEVICE Fp8Steps(const ForwardParams&, ScoutedJob, Shared& shared, u8* values)
      : values_(values), shared_(shared) {}

  FOVEAL_DEVICE void fetch(Stop<Config> stop) {
    const u8* codes = shared_.codes + i64(stop.tile()) * value_tile_bytes(Config.value_dim);
    values_.template fetch<kTileKeys>([&](int channel, int key) {
      return codes + swizzled<kTileKeys>(channel, stop.first_in_tile() + key);
    });
  }
  FOVEAL_DEVICE void land() { values_.land(); }

  FOVEAL_DEVICE void observe(int strip, StepScores& scores) {
    float tops[2];
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row)
      tops[row] = quad_max(__fmul_rz(scores.peak(row), scores.scale[row]));
    scores = softmax_[strip].observe(scores, [&](const float (&factors)[2]) {
      scale_rows<kOutputs>(output_[strip], factors);
      uncentred_[strip][0] *= factors[0];
      uncentred_[strip][1] *= factors[1];
    });
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      // A step that lies further down is worth nothing, and its scores may be too huge to cancel.
      constexpr float kNegligible = 60;
      const float top = fmaxf(tops[row], softmax_[strip].base(row) - kNegligible);
      levels_[strip][row] = __fadd_ru(top, -kTopExponent);
    }
  }

  FOVEAL_DEVICE Weights weigh(int strip, const StepScores& scores) const {
    Weights weights;
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row)
      weights.template fill<true>(row, NearestCoder(scores.scale[row], -levels_[strip][row]),
                                  scores);
    return weights;
  }

  template <class ForEach>
  FOVEAL_DEVICE void drop(int strip, Weights& weights, ForEach for_each) {
    weights.drop(for_each, [&](int row, float sum) { count(strip, row, sum, sum); });
  }

  FOVEAL_DEVICE void accumulate(const Weights (&weights)[Config.strips]) {
    const auto tile = values_.view();
    const auto sums_from = [&](int channel) {
      return Sums(weights, [&](int key) { return tile.as_right(channel, key); });
    };
    const auto tallies = sums_from(Config.output_dim());
    FOVEAL_UNROLL
    for (int i = 0; i < 2 * Config.strips; ++i)
      count(i / 2, i % 2, tallies.at(i / 2, i % 2 * 2), tallies.at(i / 2, i % 2 * 2 + 1));
    FOVEAL_UNROLL
    for (int channel = 0; channel < Config.value_dim; channel += 16) {
      bound_registers(channel);
      const auto sums = sums_from(channel);
      FOVEAL_UNROLL
      for (int i = 0; i < 8 * Config.strips; ++i) {
        float& total = output_[i / 8][channel / 2 + i % 8];
        total = fmaf(sums.at(i / 8, i % 8), gain_of(i / 8, row_of(i)), total);
      }
    }
  }

  FOVEAL_DEVICE RowResults<Config> finish(int strip) const {
    RowResults<Config> results = softmax_[strip].finish(output_[strip]);
    const ChannelMap* maps = shared_.maps + first_column();
    FOVEAL_UNROLL
    for (int i = 0; i < kOutputs; ++i) {
      if (i % 32 == 0) ptx::keep_order();
      const float sum = results.sums[row_of(i)];
      const float centred_share = (sum - uncentred_[strip][row_of(i)]) * ptx::reciprocal(sum);
      const ChannelMap map = load<Vector<ChannelMap, 2>>(maps + i / 4 * 8)[i % 2];
      results.outputs[i] = fmaf(results.outputs[i], map.scale, centred_share * map.offset);
    }
    return results;
  }

 private:
  static constexpr bool kInHalves = Config.half_sums && ptx::kSumsFp8InHalves;
  using Sums = StepSums<Config, DType::float8_e4m3fn, kInHalves>;
  static constexpr int kOutputs = Config.output_dim() / 2;
  /// Of the weight of a step's largest score. Weights vanish 16 powers of two below.
  static constexpr int kTopExponent = 6;

  // As in WideSteps.
  static_assert(1.5 * (Config.step_keys << kTopExponent) * kHalfSumsLargestCode < kFloat16Max);

  /// From a code's weight to the softmax's.
  FOVEAL_DEVICE float gain_of(int strip, int row) const {
    return ptx::exp2(levels_[strip][row] - softmax_[strip].base(row));
  }

  FOVEAL_DEVICE void count(int strip, int row, float of_all, float of_uncentred) {
    softmax_[strip].add_mass(row, of_all * gain_of(strip, row));
    uncentred_[strip][row] += of_uncentred * gain_of(strip, row);
  }

  CodeLoader<Config.output_dim() + kTallyChannels, Config.step_keys, Config.threads()> values_;
  Shared& shared_;
  Softmax<Config> softmax_[Config.strips];
  float levels_[Config.strips][2];  // The scores whose weight is 1 in this step.
  float uncentred_[Config.strips][2] = {};
  float output_[Config.strips][kOutputs] = {};
};

}  // namespace foveal::cuda::mma
