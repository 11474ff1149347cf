// The policy for softmax and P·V in E4M3. docs/gpu-kernels.md gives the reasoning.
#pragma once

#include "cuda/device/hopper/totals.cuh"
#include "cuda/device/ptx/wgmma.cuh"
#include "cuda/device/tiled/output.cuh"
#include "cuda/device/weight_codes.cuh"

namespace foveal::cuda {

/// The tensor cores sum a stretch of tiles in their short accumulator, against the stretch's own
/// maximum. Each stretch is then flushed into the totals.
template <ForwardConfig Config>
class Fp8Values {
 public:
  static constexpr int kLoadBytes = Config.value_stage_bytes();
  static constexpr int kOutputs = Config.output_dim() / 2;

  struct alignas(1024) Shared {
    u8 values[Config.stages][Config.value_stage_bytes()];
    typename Totals<Config>::Shared totals;
  };

  template <class Raw>
  using Coder = Select<Config.unbiased_sums, NearestCoder,
                       Select<Config.product_lift() != 0, LiftedCoder, DirectCoder<Raw>>>;

  template <class Raw>
  struct Observed {
    Scores<Raw> scores;
    Coder<Raw> coders[2];
  };

  using Weights = CodedWeights<kTileKeys>;

  static FOVEAL_DEVICE void load_values(Shared& shared, int stage, const ForwardParams& params,
                                        const Job<Config>& job, int tile, u32 barrier) {
    ptx::copy_bytes(ptx::shared_address(shared.values[stage]),
                    place_of(params, job).of_tile(params.quantized_values.codes, tile, kLoadBytes),
                    kLoadBytes, barrier);
  }

  FOVEAL_DEVICE Fp8Values(Shared& shared, Shelf<Config> shelf)
      : shared_(shared), totals_(shared.totals, shelf) {}

  /// Does all that needs no scores, while they are being computed. A warp's instructions between
  /// its two products are what sets the pace.
  FOVEAL_DEVICE void anticipate(const float (&scales)[2], int count) {
    ptx::keep_order();
    const bool must_look = watchful_ != 0 | count % kStretchTiles == 0 | is_steep(scales);
    ceiling_ = must_look ? kNoCeiling : height_at(kHeadroom);
    ptx::pin(ceiling_);
    if constexpr (kLift > 0) {
      FOVEAL_UNROLL
      for (int row = 0; row < 2; ++row) {
        coders_[row] = {kLift, 1.0F / kLift, scales[row], -mass_.references[row]};
        coders_[row].pin();
      }
    }
    ptx::keep_order();
  }

  /// Makes room for the tile's largest scores.
  template <bool Edge, class Raw>
  FOVEAL_DEVICE Observed<Raw> observe(Scores<Raw> scores, int count) {
    Raw peaks[2] = {scores.peak(0), scores.peak(1)};
    // Not fused with the subtraction, so that a reference cancels its own score however large; and
    // rounded down, so that a coder which does fuse the two cannot lose that score's weight.
    const auto top = [&](int row) {
      return __fmul_rd(product_of<Edge>(peaks[row]), scores.scale[row]);
    };
    float rises[2];
    const auto find_rises = [&] {
      FOVEAL_UNROLL
      for (int row = 0; row < 2; ++row) rises[row] = top(row) - mass_.references[row];
    };
    float origins[2] = {};  // What has been taken from the scores.
    const auto levels = [&](int row) -> RowLevels<Raw> {
      const float reference = mass_.references[row];
      return {peaks[row], scores.scale[row], kDirectFloats ? reference - origins[row] : reference,
              rises[row]};
    };

    must_flush_ = false;
    bool unusual;
    if constexpr (kLift > 0) {
      FOVEAL_UNROLL
      for (int row = 0; row < 2; ++row) heights_[row] = coders_[row].code(peaks[row]);
      unusual = max(heights_[0], heights_[1]) > ceiling_;
    } else {
      find_rises();
      unusual = fmaxf(fmaxf(rises[0], rises[1]), 0) > ceiling_ | may_have_sunk(rises) |
                has_huge_reference();
    }
    if (any_lane(unusual)) {
      const bool steep = kLift > 0 && any_lane(is_steep(scores.scale));
      if constexpr (kLift > 0) find_rises();
      if ((kLift == 0 || steep) && any_lane(may_have_sunk(rises))) {
        FOVEAL_UNROLL
        for (int row = 0; row < 2; ++row)
          limit_scale(scores.scale[row], -product_of<Edge>(peaks[row]));
      }
      const bool may_dominate = adapt({top(0), top(1)}, count);
      ptx::pin(peaks);  // Computing the tops again is cheaper than registers to keep them in.
      find_rises();
      if constexpr (kLift > 0) {
        FOVEAL_UNROLL
        for (int row = 0; row < 2; ++row) {
          // Where a row has seen no key, the offset must stay subnormal for hidden scores to get 0.
          const float rise = fminf(-mass_.references[row], 4 * LiftedCoder::kMostScore);
          coders_[row] = {kLift, 1.0F / kLift, scores.scale[row], rise};
          heights_[row] = coders_[row].code(peaks[row]);
        }
      }
      const bool lone[2] = {has_lone_peak(rises[0]), has_lone_peak(rises[1])};
      if (may_dominate & (lone[0] | lone[1])) {
        FOVEAL_UNROLL
        for (int row = 0; row < 2; ++row)
          if (lone[row]) weigh_vanishing<Edge>(scores, row);
      }
      // A NaN scale gives weights of 0, which must not pass for a row that the mask hides.
      if constexpr (Config.with_seen) {
        FOVEAL_UNROLL
        for (int row = 0; row < 2; ++row) mass_.sums[row] += 0 * scores.scale[row];
      }
      if constexpr (kDirectFloats) {
        if (any_lane(has_huge_reference())) measure_from_references(scores, origins);
      }
      if constexpr (kLift > 0) {
        if (steep) {
          lower(scores, peaks);
          FOVEAL_UNROLL
          for (int row = 0; row < 2; ++row) {
            coders_[row] = LiftedCoder(levels(row));
            heights_[row] = coders_[row].code(peaks[row]);
          }
        }
      }
    }
    if constexpr (kLift > 0) {
      return {scores, {coders_[0], coders_[1]}};
    } else {
      heights_[0] = rises[0], heights_[1] = rises[1];
      return {scores, {Coder<Raw>(levels(0)), Coder<Raw>(levels(1))}};
    }
  }

  template <bool Edge, class Raw, class Midway>
  FOVEAL_DEVICE Weights weigh(const Observed<Raw>& observed, Midway) {
    Weights weights;
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row)
      weights.template fill<Edge>(row, observed.coders[row], observed.scores);
    if constexpr (kFlushesLate) {
      ptx::pin(weights.words);
      if (must_flush_) totals_.add(stretch_, flushed_);
    }
    return weights;
  }

  template <class ForEach>
  FOVEAL_DEVICE void drop(Weights& weights, ForEach for_each) {
    weights.drop(for_each, [&](int row, float sum) {
      mass_.sums[row] += sum;
      stretch_.uncentred(row) += sum;
    });
  }

  template <class Meanwhile>
  FOVEAL_DEVICE void accumulate(Weights weights, int stage, int /*count*/, Meanwhile meanwhile) {
    const auto values = ptx::Descriptor::of<kTileKeys>(shared_.values, stage);
    ptx::pin(weights.words);
    ptx::pin(stretch_.sums);
    ptx::wgmma_begin();
    FOVEAL_UNROLL
    for (int key = 0; key < kTileKeys; key += 32) {
      const u32* left = weights.words + key / 8;
      if constexpr (kLeading > 0)
        ptx::wgmma_fp8<kFormat, kFormat, kLeading>(stretch_.sums, left, values + key);
      ptx::wgmma_fp8<kFormat, kFormat, kOutputs + 4 - kLeading>(
          stretch_.sums + kLeading, left, values + (2 * kLeading * kTileKeys + key));
    }
    ptx::wgmma_commit();
    ptx::keep_order();  // This too belongs under the product.
    watchful_ |= whole_quads(heights_[0] < height_at(-kFaint)) |
                 whole_quads(heights_[1] < height_at(-kFaint));
    ptx::pin(watchful_);
    meanwhile();
    ptx::keep_order();
    ptx::wgmma_await<0>();
    ptx::pin(stretch_.sums);
    ptx::pin(weights.words);
    // The row sums have no signs to cancel the truncation, so they leave after every tile.
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      mass_.sums[row] += stretch_.tally(row);
      stretch_.clear(stretch_.tally(row));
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

    float uncentred[2];
    const Mass mass = totals_.add_into(stretch_, mass_, uncentred);
    FOVEAL_UNROLL
    for (int i = 0; i < kFetches; ++i) store(room + 64 * i + thread % 32 * 2, fetched[i]);
    __syncwarp();

    RowResults<Config> results;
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
      if (group % 8 == 0) ptx::keep_order();  // Or the maps are loaded all at once, and spill.
      const auto maps = load<TwoMaps>(room + 8 * group + thread % 4 * 2);
      FOVEAL_UNROLL
      for (int i = 4 * group; i < 4 * group + 4; ++i) {
        results.outputs[i] = fmaf(stretch_.sums[i] * inverses[row_of(i)], maps[i % 2].scale,
                                  centred_shares[row_of(i)] * maps[i % 2].offset);
      }
    }
    __syncwarp();  // Before the next queries replace the maps.
    return results;
  }

 private:
  static constexpr bool kDirectFloats = !Config.unbiased_sums && !Config.int8_scores;

  static constexpr int kLift = Config.product_lift();
  static constexpr DType kFormat = DType::float8_e4m3fn;
  static constexpr int kLeading = leading_channels(Config.output_dim()) / 2;

  /// Whether a flush waits until the scores have left their registers. Loads from the workspace
  /// need those, and otherwise the branch is not worth its time.
  static constexpr bool kFlushesLate = !Config.shelf_on_chip;

  /// Truncation shrinks a sum of like-signed terms by up to 0.3% for each tile of the stretch.
  static constexpr int kStretchTiles = 16;
  /// Weights vanish 13.7 below the reference. A tile whose best key is this far below starts a new
  /// stretch, so that the long tail behind a dominant key keeps its mass.
  static constexpr float kFaint = 8;
  /// The same right after the first tile, where sinks usually lie. Anywhere else it would cost
  /// time.
  static constexpr float kFaintAfterFirst = 4;
  /// After a key that rises so far, one faint tile is enough. Otherwise it takes two in a row.
  static constexpr float kJump = 6;

  static FOVEAL_DEVICE HeadPlace place_of(const ForwardParams& params, const Job<Config>& job) {
    return head_place<Config.staged_values>(params, params.quantized_values.strides, job);
  }

  /// How far a thread's peak lies above the reference: as a rise, or as its code.
  using Height = Select<kLift != 0, int, float>;
  static FOVEAL_DEVICE constexpr Height height_at(float rise) {
    return kLift > 0 ? kTopCode + 8 * rise : rise;
  }

  static constexpr Height kNoCeiling = -1;

  /// Whether lifted scores would be too large for their coder.
  static FOVEAL_DEVICE bool is_steep(const float (&scales)[2]) {
    constexpr float kMostScale = LiftedCoder::kMostScore / larger(1, 2 * kLift);
    return kLift > 0 && (scales[0] > kMostScale | scales[1] > kMostScale);
  }

  /// Whether a peak is hidden, or has overflowed downwards.
  static FOVEAL_DEVICE bool may_have_sunk(const float (&rises)[2]) {
    return !Config.with_terms() && fminf(rises[0], rises[1]) == -infinity();
  }

  /// -inf for a hidden score.
  template <bool Edge, class Raw>
  static FOVEAL_DEVICE float product_of(Raw score) {
    if constexpr (kLift > 0) return Scores<Raw>::template to_float<Edge, kLift>(score);
    return Scores<Raw>::template to_float<Edge>(score);
  }

  /// Takes most of the lift off again. What becomes negative would have had no weight.
  static FOVEAL_DEVICE void lower(Scores<int>& scores, int (&peaks)[2]) {
    int drops[2];
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const int lowered = max(1, int(0x1p10F * ptx::reciprocal(scores.scale[row])));
      drops[row] = peaks[row] - min(peaks[row], lowered);
      peaks[row] -= drops[row];
    }
    FOVEAL_UNROLL
    for (int i = 0; i < scores.kCount; ++i) scores.raw[i] -= drops[row_of(i)];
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
    if (depth <= kFloatMax && scale <= kFloatMax && depth * scale > 0.999F * kFloatMax)
      scale = 0.999F * kFloatMax * ptx::reciprocal(depth);
  }

  /// Flushes and moves the references, as far as this tile needs. Says whether a key of it may
  /// stand far above the others. The whole warp comes here.
  FOVEAL_DEVICE bool adapt(const float (&thread_tops)[2], int count) {
    const float tops[2] = {quad_max(thread_tops[0]), quad_max(thread_tops[1])};
    const float rises[2] = {tops[0] - mass_.references[0], tops[1] - mass_.references[1]};
    const float faint = watchful_ == 0 ? infinity() : count == 1 ? kFaintAfterFirst : kFaint;
    const bool flush =
        (count > 0 & count % kStretchTiles == 0) | any_lane(fminf(rises[0], rises[1]) < -faint);
    watchful_ = __ballot_sync(kAllLanes, fmaxf(rises[0], rises[1]) > kJump);

    if (flush) {
      flushed_ = mass_;
      FOVEAL_UNROLL
      for (int row = 0; row < 2; ++row) {
        mass_.references[row] = fmaxf(tops[row], -kFloatMax);
        mass_.sums[row] = 0;
      }
      if constexpr (kFlushesLate) {
        must_flush_ = true;
      } else {
        totals_.add(stretch_, flushed_);
      }
    } else {
      float factors[2];
      FOVEAL_UNROLL
      for (int row = 0; row < 2; ++row) {
        factors[row] = ptx::exp2(fminf(mass_.references[row] - tops[row], 0));
        mass_.references[row] = fmaxf(tops[row], mass_.references[row]);
        mass_.sums[row] *= factors[row];
      }
      scale_rows<kOutputs>(stretch_.sums, factors);
      stretch_.uncentred(0) *= factors[0];
      stretch_.uncentred(1) *= factors[1];
    }
    return flush | watchful_ != 0;
  }

  /// Whether, in some row of the warp, three lanes have no key near the reference.
  static FOVEAL_DEVICE bool has_lone_peak(float rise) {
    constexpr float kFarBelow = -10;
    const u32 far = __ballot_sync(kAllLanes, rise < kFarBelow);
    const u32 both = far & far >> 1, one = far ^ far >> 1;  // Of each pair of lanes.
    return ((both & one >> 2 | one & both >> 2) & kFirstLanesOfQuads) != 0;
  }

  /// Beside a dominant key, the faint keys of its tile have no code, or one that the accumulator
  /// truncates away. This adds their mass to the sums, so that they count with V's mean for a
  /// value.
  template <bool Edge, class Raw>
  FOVEAL_DEVICE void weigh_vanishing(Scores<Raw>& scores, int row) {
    constexpr float kVanishing = -13.25F;
    float lost = 0;
    FOVEAL_UNROLL
    for (int bit = 0; bit < scores.kCount / 2; ++bit) {
      Raw& score = scores.raw[element_at(row, bit)];
      const float rise = fmaf(product_of<Edge>(score), scores.scale[row], -mass_.references[row]);
      lost += ptx::exp2(rise < kVanishing ? rise : -infinity());
      // NearestCoder reaches lower, and the keys before the dominant one would count twice.
      if (Config.unbiased_sums && rise < kVanishing) scores.hide(score);
    }
    mass_.sums[row] += quad_sum(lost) * kTopWeight;
  }

  Shared& shared_;
  Totals<Config> totals_;
  Stretch<kOutputs> stretch_;
  Mass mass_;
  u32 watchful_ = 0;  // Not 0 if the warp has just met a jump or a faint tile.

  // Of the current tile.
  Height heights_[2];
  LiftedCoder coders_[2];
  Height ceiling_;  // Above it, observe() looks closer.
  bool must_flush_;
  Mass flushed_;
};

}  // namespace foveal::cuda
