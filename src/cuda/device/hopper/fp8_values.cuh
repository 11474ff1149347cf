// The policy for softmax and P·V in E4M3. docs/gpu-kernels.md gives the reasoning.
#pragma once

#include "cuda/device/hopper/shelf.cuh"
#include "cuda/device/ptx/wgmma.cuh"
#include "cuda/device/tiled/output.cuh"
#include "cuda/device/weight_codes.cuh"

namespace foveal::cuda {

/// The tensor cores sum a stretch of tiles in their short accumulator, against the stretch's own
/// maximum. Each stretch is then flushed into true FP32 totals on the shelf.
template <ForwardConfig Config>
class Fp8Values {
 public:
  static constexpr int kLoadBytes = Config.value_stage_bytes();
  static constexpr int kOutputs = Config.output_dim() / 2;

  /// Of a thread's two rows: the score that their weights are measured from, and their sum.
  struct alignas(16) Mass {
    float references[2] = {-kFloatMax, -kFloatMax};  // Finite, so that a hidden score weighs 0.
    float sums[2] = {};
  };

  struct alignas(1024) Shared {
    u8 values[Config.stages][Config.value_stage_bytes()];
    Vector<float, 2> total_uncentred[Config.consumer_threads()];
    Mass total_masses[Config.consumer_threads() / 4];  // Of each quad.
  };

  template <class Raw>
  struct Observed {
    Scores<Raw> scores;
    RowLevels<Raw> levels[2];
  };

  using Weights = CodedWeights<kTileKeys>;

  static FOVEAL_DEVICE void load_values(Shared& shared, int stage, const ForwardParams& params,
                                        const Job<Config>& job, int tile, u32 barrier) {
    ptx::copy_bytes(ptx::shared_address(shared.values[stage]),
                    place_of(params, job).of_tile(params.quantized_values.codes, tile, kLoadBytes),
                    kLoadBytes, barrier);
  }

  FOVEAL_DEVICE Fp8Values(Shared& shared, Shelf<Config> shelf) : shared_(shared), shelf_(shelf) {
    const u32 thread = thread_index();
    if (thread % 4 == 0) shared_.total_masses[thread / 4] = {};
    __syncwarp();
    shared_.total_uncentred[thread] = {};
    if constexpr (kStartsStale) return;
    FOVEAL_UNROLL
    for (int group = 0; group < kOutputs / 4; ++group) totals(group, thread) = {};
  }

  /// Makes room for the tile's largest scores.
  template <bool Edge, class Raw>
  FOVEAL_DEVICE Observed<Raw> observe(Scores<Raw> scores, int count) {
    Raw peaks[2] = {scores.peak(0), scores.peak(1)};
    // Not fused with the subtraction, so that a reference cancels its own score however large; and
    // rounded down, so that a coder which does fuse the two cannot lose that score's weight.
    const auto top = [&](int row) {
      return __fmul_rd(scores.template to_float<Edge>(peaks[row]), scores.scale[row]);
    };
    float rises[2] = {top(0) - mass_.references[0], top(1) - mass_.references[1]};
    float origins[2] = {};  // What has been taken from the scores.
    if (any_lane(out_of_range(rises[0]) | out_of_range(rises[1]) | has_huge_reference()) |
        (count % kStretchTiles == 0) | (count == 1)) {
      if (!Config.with_terms() && any_lane(fminf(rises[0], rises[1]) == -infinity())) {
        FOVEAL_UNROLL
        for (int row = 0; row < 2; ++row)
          limit_scale(scores.scale[row], -scores.template to_float<Edge>(peaks[row]));
      }
      const bool moved = adapt({top(0), top(1)}, count);
      ptx::pin(peaks);  // Computing the tops again is cheaper than registers to keep them in.
      FOVEAL_UNROLL
      for (int row = 0; row < 2; ++row) rises[row] = top(row) - mass_.references[row];
      if (moved && (has_lone_peak(rises[0]) | has_lone_peak(rises[1])))
        weigh_vanishing<Edge>(scores);
      // A NaN scale gives weights of 0, which must not pass for a row that the mask hides.
      if constexpr (Config.with_seen) {
        FOVEAL_UNROLL
        for (int row = 0; row < 2; ++row) mass_.sums[row] += 0 * scores.scale[row];
      }
      if constexpr (kDirectFloats) {
        if (any_lane(has_huge_reference())) measure_from_references(scores, origins);
      }
    }
    const auto levels = [&](int row) -> RowLevels<Raw> {
      const float reference = mass_.references[row];
      return {peaks[row], scores.scale[row], kDirectFloats ? reference - origins[row] : reference,
              rises[row]};
    };
    return {scores, {levels(0), levels(1)}};
  }

  template <bool Edge, class Raw, class Midway>
  FOVEAL_DEVICE Weights weigh(const Observed<Raw>& observed, Midway) const {
    Weights weights;
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row)
      weights.template fill<Edge>(row, Coder<Raw>(observed.levels[row]), observed.scores);
    return weights;
  }

  template <class ForEach>
  FOVEAL_DEVICE void drop(Weights& weights, ForEach for_each) {
    weights.drop(for_each, [&](int row, float sum) {
      mass_.sums[row] += sum;
      uncentred_sum(row) += sum;
    });
  }

  FOVEAL_DEVICE void accumulate(Weights weights, int stage, int /*count*/) {
    const auto values = ptx::Descriptor::of<kTileKeys>(shared_.values, stage);
    ptx::pin(weights.words);
    ptx::pin(stretch_);
    ptx::wgmma_begin();
    FOVEAL_UNROLL
    for (int key = 0; key < kTileKeys; key += 32) {
      const u32* left = weights.words + key / 8;
      if constexpr (kLeading > 0)
        ptx::wgmma_fp8<kFormat, kFormat, kLeading>(stretch_, left, values + key);
      ptx::wgmma_fp8<kFormat, kFormat, kOutputs + 4 - kLeading>(
          stretch_ + kLeading, left, values + (2 * kLeading * kTileKeys + key));
    }
    ptx::wgmma_finish();
    ptx::pin(stretch_);
    ptx::pin(weights.words);
    // The row sums have no signs to cancel the truncation, so they leave after every tile.
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      mass_.sums[row] += stretch_[kOutputs + 2 * row];
      clear(stretch_[kOutputs + 2 * row]);
    }
  }

  FOVEAL_DEVICE RowResults<Config> finish(const ForwardParams& params, Rows<Config> rows,
                                          void* spare) {
    // A thread needs more channel maps than it has registers for. So the warp fetches each once,
    // and shares them through `spare`, shared memory that the warp has to itself.
    using TwoMaps = Vector<ChannelMap, 2>;
    constexpr int kFetches = ceil_div(Config.output_dim(), 64);
    const u32 thread = thread_index();
    const ChannelMap* channels =
        place_of(params, rows.job).of_head(params.quantized_values.channels, Config.tile_dim());
    auto* room = static_cast<ChannelMap*>(spare);
    TwoMaps fetched[kFetches];
    FOVEAL_UNROLL
    for (int i = 0; i < kFetches; ++i)
      fetched[i] = load<TwoMaps>(channels + 64 * i + thread % 32 * 2);

    const Mass mass =
        merge(mass_, [&](int group, const Vector<float, 4>& total, Vector<float, 4>&) {
          FOVEAL_UNROLL
          for (int i = 0; i < 4; ++i) stretch_[4 * group + i] = total[i];
          shelf_.pace(group + 1);
        });
    FOVEAL_UNROLL
    for (int i = 0; i < kFetches; ++i) store(room + 64 * i + thread % 32 * 2, fetched[i]);
    __syncwarp();

    RowResults<Config> results;
    const Vector<float, 2> uncentred = shared_.total_uncentred[thread];
    float inverses[2], centred_shares[2];
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      // A NaN in Q or K makes a NaN scale, and so weights of 0: 0 / 0 brings the NaN back.
      const float sum = Config.with_seen || mass.sums[row] > 0 ? mass.sums[row] : quiet_nan();
      inverses[row] = ptx::reciprocal(sum);
      centred_shares[row] = (sum - uncentred[row]) * inverses[row];
      results.log2_sums[row] = mass.references[row] + __log2f(sum * (1 / kTopWeight));
      if constexpr (Config.peaks && kDirectFloats) {
        results.bases[row] = mass.references[row], results.sums[row] = sum * (1 / kTopWeight);
      } else if constexpr (Config.peaks) {  // Rounded as NearestCoder's offset is.
        results.bases[row] = mass.references[row] - kTopLog2, results.sums[row] = sum;
      }
    }
    FOVEAL_UNROLL
    for (int group = 0; group < kOutputs / 4; ++group) {
      shelf_.pace(group);
      const auto maps = load<TwoMaps>(room + 8 * group + thread % 4 * 2);
      FOVEAL_UNROLL
      for (int i = 4 * group; i < 4 * group + 4; ++i) {
        results.outputs[i] = fmaf(stretch_[i] * inverses[row_of(i)], maps[i % 2].scale,
                                  centred_shares[row_of(i)] * maps[i % 2].offset);
      }
    }
    __syncwarp();  // Before the next queries replace the maps.
    return results;
  }

 private:
  template <class Raw>
  using Coder = Select<Config.unbiased_sums, NearestCoder, DirectCoder<Raw>>;
  static constexpr bool kDirectFloats = !Config.unbiased_sums && !Config.int8_scores;

  static constexpr DType kFormat = DType::float8_e4m3fn;
  static constexpr int kLeading = leading_channels(Config.output_dim()) / 2;

  /// Whether the totals are not cleared, but ignored while they have no mass. That gains rows of
  /// 512 keys 4% on an H100, where there is a register for it.
  static constexpr bool kStartsStale = Config.shelf_on_chip && !Config.unbiased_sums;

  /// Truncation shrinks a sum of like-signed terms by up to 0.3% for each tile of the stretch.
  static constexpr int kStretchTiles = 16;
  /// Weights vanish 13.7 below the reference. A tile whose best key is this far below starts a new
  /// stretch, so that the long tail behind a dominant key keeps its mass.
  static constexpr float kFaint = 8;
  /// The same right after the first tile, where sinks usually lie. Anywhere else it would cost
  /// time.
  static constexpr float kFaintAfterFirst = 4;

  static FOVEAL_DEVICE HeadPlace place_of(const ForwardParams& params, const Job<Config>& job) {
    return head_place<Config.staged_values>(params, params.quantized_values.strides, job);
  }

  /// Whether the rise is outside [-kFaint, kHeadroom].
  static FOVEAL_DEVICE bool out_of_range(float rise) {
    constexpr float kHalfWidth = (kHeadroom + kFaint) / 2;
    return fabsf(rise + (kFaint - kHalfWidth)) > kHalfWidth;
  }

  FOVEAL_DEVICE bool has_huge_reference() const {
    const float largest = fmaxf(fabsf(mass_.references[0]), fabsf(mass_.references[1]));
    return kDirectFloats && largest > DirectCoder<float>::kMostReference;
  }

  /// Rounds each score as a reference is rounded, so that the two cancel.
  FOVEAL_DEVICE void measure_from_references(Scores<float>& scores, float (&origins)[2]) const {
    FOVEAL_UNROLL
    for (int i = 0; i < scores.kCount; ++i) {
      scores.raw[i] =
          __fmul_rd(scores.raw[i], scores.scale[row_of(i)]) - mass_.references[row_of(i)];
    }
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) scores.scale[row] = 1, origins[row] = mass_.references[row];
  }

  /// Keeps a visible peak, `depth` below 0, from overflowing to -inf, which would hide it. A scale
  /// that is infinite tells of an input that is, and must stay so.
  static FOVEAL_DEVICE void limit_scale(float& scale, float depth) {
    if (is_finite(depth) && is_finite(scale) && depth * scale > 0.999F * kFloatMax)
      scale = 0.999F * kFloatMax * ptx::reciprocal(depth);
  }

  /// Flushes and moves the references, as far as this tile needs, and says whether it did.
  /// The whole warp comes here.
  FOVEAL_DEVICE bool adapt(const float (&thread_tops)[2], int count) {
    const float rises[2] = {thread_tops[0] - mass_.references[0],
                            thread_tops[1] - mass_.references[1]};
    const float faint = count == 1 ? kFaintAfterFirst : kFaint;
    const bool flush = (count > 0 & count % kStretchTiles == 0) | any_quad(rises[0] < -faint) |
                       any_quad(rises[1] < -faint);
    if (!(flush | any_lane(fmaxf(rises[0], rises[1]) > kHeadroom))) return false;

    const float tops[2] = {quad_max(thread_tops[0]), quad_max(thread_tops[1])};
    if (flush) {
      const Mass flushed = mass_;
      FOVEAL_UNROLL
      for (int row = 0; row < 2; ++row) {
        mass_.references[row] = fmaxf(tops[row], -kFloatMax);
        mass_.sums[row] = 0;
      }
      merge(flushed, [&](int group, const Vector<float, 4>& total, Vector<float, 4>& slot) {
        slot = total;
        FOVEAL_UNROLL
        for (int i = 4 * group; i < 4 * group + 4; ++i) clear(stretch_[i]);
      });
    } else {
      float factors[2];
      FOVEAL_UNROLL
      for (int row = 0; row < 2; ++row) {
        factors[row] = ptx::exp2(fminf(mass_.references[row] - tops[row], 0));
        mass_.references[row] = fmaxf(tops[row], mass_.references[row]);
        mass_.sums[row] *= factors[row];
      }
      scale_rows<kOutputs>(stretch_, factors);
      uncentred_sum(0) *= factors[0];
      uncentred_sum(1) *= factors[1];
    }
    return true;
  }

  /// Whether, in some row of the warp, three lanes have no key near the reference.
  static FOVEAL_DEVICE bool has_lone_peak(float rise) {
    constexpr float kFarBelow = -10;
    return any_lane(quad_sum(rise < kFarBelow ? 1 : 0) == 3);
  }

  /// Beside a dominant key, the faint keys of its tile have no code, or one that the accumulator
  /// truncates away. This adds their mass to the sums, so that they count with V's mean for a
  /// value.
  template <bool Edge, class Raw>
  FOVEAL_DEVICE void weigh_vanishing(Scores<Raw>& scores) {
    constexpr float kVanishing = -13.25F;
    float lost[2] = {};
    FOVEAL_UNROLL
    for (int i = 0; i < scores.kCount; ++i) {
      const int row = row_of(i);
      const float rise = fmaf(scores.template to_float<Edge>(scores.raw[i]), scores.scale[row],
                              -mass_.references[row]);
      if (!(rise < kVanishing)) continue;
      lost[row] += ptx::exp2(rise);
      // NearestCoder reaches lower, and the keys before the dominant one would count twice.
      if constexpr (Config.unbiased_sums) scores.hide(scores.raw[i]);
    }
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) mass_.sums[row] += quad_sum(lost[row]) * kTopWeight;
  }

  FOVEAL_DEVICE Vector<float, 4>& totals(int group, u32 thread) const {
    return shelf_.template at<Vector<float, 4>>(group, thread);
  }

  /// Of the weights of the keys that are not centred.
  FOVEAL_DEVICE float& uncentred_sum(int row) { return stretch_[kOutputs + 2 * row + 1]; }

  /// Assigning 0 would make ptxas serialise the products.
  static FOVEAL_DEVICE void clear(float& accumulator) { accumulator *= 0; }

  /// Adds the stretch to the totals, and hands them to `keep` four at a time.
  template <class Keep>
  FOVEAL_DEVICE Mass merge(const Mass& stretch, Keep keep) {
    const u32 thread = thread_index();
    Mass mass = shared_.total_masses[thread / 4];
    const bool has_totals = !kStartsStale || mass.sums[0] != 0 || mass.sums[1] != 0;
    float total_factors[2], stretch_factors[2];
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float reference = fmaxf(mass.references[row], stretch.references[row]);
      total_factors[row] = ptx::exp2(mass.references[row] - reference);
      stretch_factors[row] = ptx::exp2(stretch.references[row] - reference);
      mass.references[row] = reference;
      mass.sums[row] =
          mass.sums[row] * total_factors[row] + stretch.sums[row] * stretch_factors[row];
    }
    __syncwarp();  // The quad has read what its first lane now replaces.
    if (thread % 4 == 0) shared_.total_masses[thread / 4] = mass;
    __syncwarp();
    Vector<float, 2> uncentred = shared_.total_uncentred[thread];
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      uncentred[row] =
          uncentred[row] * total_factors[row] + uncentred_sum(row) * stretch_factors[row];
      clear(uncentred_sum(row));
    }
    shared_.total_uncentred[thread] = uncentred;
    FOVEAL_UNROLL
    for (int group = 0; group < kOutputs / 4; ++group) {
      Vector<float, 4> total{};
      if (has_totals) total = totals(group, thread);
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i) {
        total[i] = total[i] * total_factors[row_of(i)] +
                   stretch_[4 * group + i] * stretch_factors[row_of(i)];
      }
      keep(group, total, totals(group, thread));
    }
    return mass;
  }

  Shared& shared_;
  Shelf<Config> shelf_;
  float stretch_[kOutputs + 4] = {};  // The last four come from the tally channels.
  Mass mass_;
};

}  // namespace foveal::cuda
