// The policies for softmax and P·V. An object belongs to one thread.
#pragma once

#include "cuda/device/mma/bank.cuh"
#include "cuda/device/mma/loaders.cuh"
#include "cuda/device/tiled/softmax.cuh"
#include "cuda/device/weight_codes.cuh"

namespace foveal::cuda::mma {

/// Each strip's fragment of one step and 16 channels, for a thread that scales it and adds it to
/// its totals in FP32. So the tensor cores' truncation cannot build up, and their sums may be
/// float16.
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
  struct Shared {
    typename Loader::Shared values;
    Select<Config.banks(), typename Bank<Config>::Shared, u8> bank;

    FOVEAL_DEVICE void locate(const ForwardParams& params, ScoutedJob job) {
      values.locate(params, job);
    }
  };
  /// If it can, a warp weighs the later keys while the earlier ones are multiplied.
  static constexpr bool kWeighsLate = Config.banks() && !Config.dropout;
  using Weights = Select<kWeighsLate, const StepScores*, WideWeights<Config.step_keys>>;

  FOVEAL_DEVICE WideSteps(const ForwardParams& params, ScoutedJob job, Shared& shared, u8* values)
      : params_(params), job_(job), shared_(shared), values_(params, job, values, shared.values) {
    if constexpr (Config.banks()) {
      FOVEAL_UNROLL
      for (int strip = 0; strip < Config.strips; ++strip) bank(strip).open();
    }
  }

  FOVEAL_DEVICE void fetch(Stop<Config> stop) { values_.fetch(stop); }
  FOVEAL_DEVICE void land() { values_.land(); }

  FOVEAL_DEVICE void observe(int strip, StepScores& scores) {
    scores = softmax_[strip].observe(
        scores, [&](const float (&factors)[2]) { scale_rows<kOutputs>(output_[strip], factors); });
  }

  FOVEAL_DEVICE Weights weigh(int strip, const StepScores& scores) {
    if constexpr (kWeighsLate) {
      return &scores;
    } else {
      return softmax_[strip].weigh(scores, [](float (&)[2]) {});
    }
  }

  template <class ForEach>
  FOVEAL_DEVICE void drop(int /*strip*/, Weights& weights, ForEach for_each) const {
    weights.drop(for_each);
  }

  FOVEAL_DEVICE void accumulate(Stop<Config> stop, const Weights (&weights)[Config.strips]) {
    if constexpr (Config.banks()) {
      const auto tile = values_.view();
      constexpr int kChannels = round_up(Config.value_dim, 16), kBytes = 2 * Config.step_keys;
      multiply<ProductShape{Config.element(), kBytes, kChannels, Config.strips, /*precise=*/false,
                            kChannels / 16}>(
          [&](int strip, int channel) { return output_[strip] + channel / 2; },
          [&](int strip, int byte) { return operand(strip, weights[strip], byte); },
          [&](int channel, int byte) { return tile.as_right_transposed(byte / 2, 2 * channel); });
    } else {
#pragma unroll 1
      while (add_halved(weights)) values_.load_next_layer(stop);
    }
  }

  /// Between two steps. It goes by their places, so that a row's sums do not depend on which tiles
  /// the other rows need.
  FOVEAL_DEVICE void move_on(Stop<Config> last, Stop<Config> next) {
    if constexpr (Config.banks()) {
      constexpr u32 kBankSteps = 4096 / Config.step_keys;
      if (next.tasks == 0 || last.index / kBankSteps == next.index / kBankSteps) return;
      FOVEAL_UNROLL
      for (int strip = 0; strip < Config.strips; ++strip) {
        bank(strip).withdraw(output_[strip], bases(strip));
        bank(strip).deposit(output_[strip], bases(strip));
      }
    }
  }

  FOVEAL_DEVICE RowResults<Config> finish(int strip) {
    if constexpr (Config.banks()) bank(strip).withdraw(output_[strip], bases(strip));
    return softmax_[strip].finish(output_[strip], Config.half_values ? kRoom : 1);
  }

 private:
  static constexpr int kOutputs = Config.output_dim() / 2;
  /// Float16's weights are above 1, and the totals of a large V must not overflow for that.
  static constexpr float kRoom = 0x1p15F;

  /// Says whether the step has another layer.
  FOVEAL_DEVICE bool add_halved(const Weights (&weights)[Config.strips]) {
    const auto tile = values_.view();
    bool has_more = false;
    FOVEAL_UNROLL
    for (int channel = 0; channel < Config.value_dim; channel += 16) {
      bound_registers(channel);
      const StepSums<Config, DType::float16, Config.half_sums> sums(
          weights, [&](int byte) { return tile.as_right_transposed(byte / 2, 2 * channel); });
      const auto factors = load<Vector<float, 2>>(&values_.factors()[channel / 8]);
      has_more |= Loader::kLayered && (factors[0] < 0 || factors[1] < 0);
      FOVEAL_UNROLL
      for (int i = 0; i < 8 * Config.strips; ++i) {
        float& total = output_[i / 8][channel / 2 + i % 8];
        total = fmaf(sums.at(i / 8, i % 8), fabsf(factors[i % 8 / 4]) / kRoom, total);
      }
    }
    return has_more;
  }

  FOVEAL_DEVICE Matrices operand(int strip, const Weights& weights, int byte) {
    if constexpr (kWeighsLate) {
      Matrices pairs;
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i) pairs[i] = softmax_[strip].weigh_pair(*weights, byte / 4 + 2 * i);
      return pairs;
    } else {
      return matrices_at(weights.words, byte);
    }
  }

  FOVEAL_DEVICE Bank<Config> bank(int strip) const {
    return {params_, shared_.bank, job_, consumer_of<Config>(strip)};
  }
  FOVEAL_DEVICE Vector<float, 2> bases(int strip) const {
    return {softmax_[strip].base(0), softmax_[strip].base(1)};
  }

  // No sum of float16 can overflow, even if all weights and values are as large as they can be.
  static_assert(!Config.half_sums ||
                1.5 * (Config.step_keys << Softmax<Config>::kMaxExponent << Loader::kTopExponent) <
                    kFloat16Max);

  const ForwardParams& params_;
  ScoutedJob job_;
  Shared& shared_;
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

  FOVEAL_DEVICE void accumulate(Stop<Config>, const Weights (&weights)[Config.strips]) {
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

  FOVEAL_DEVICE void move_on(Stop<Config>, Stop<Config>) const {}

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
