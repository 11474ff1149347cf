// The ways from a row's scores to the E4M3 bytes of its softmax weights. A coder is made
// for each row and tile; its call packs four weights, the first in the low byte.
#pragma once

#include "cuda/device/fragment.cuh"
#include "cuda/device/quantize.cuh"

namespace foveal::cuda {

/// The weight of a row's reference score. Two octaves above it E4M3 ends.
inline constexpr float kTopWeight = 112;
inline constexpr float kTopLog2 = 6.807355F;
inline constexpr float kHeadroom = 1.9F;
/// kTopWeight's. At its mantissa, 1.75, E4M3 exceeds a true power of 2^(1/8) by just its average,
/// so a DirectCoder gives the key that sets the reference neither more nor less than its share.
inline constexpr float kTopCode = 110;

/// A thread's view of one row in one tile. All but `peak` are in units of log2.
template <class Raw>
struct RowLevels {
  Raw peak;         ///< The largest raw score.
  float scale;      ///< Of one raw unit.
  float reference;  ///< The score that gets kTopWeight.
  float rise;       ///< Of the peak above the reference; at most kHeadroom.
};

/// Writes the byte directly, as 8 * log2(weight) plus a constant: no exp2 and no conversion. E4M3
/// is linear between powers of two, so this errs by up to 4% even on average over similar scores.
/// That cancels in the output, but would not in a log-sum-exp.
template <class Raw>
class DirectCoder;

/// The arithmetic is done on subnormal floats, whose bits are small integers. One saturating
/// multiply-add then scales, rounds and clamps: a negative integer reads as NaN or as a negative
/// float, and either gives 0.
template <>
class DirectCoder<int> {
 public:
  FOVEAL_DEVICE explicit DirectCoder(const RowLevels<int>& row) : slope_(__fmul_rz(8, row.scale)) {
    // The raw distance from the peak down to code 0, within the 2^23 that a subnormal can hold.
    const float share = fmaf(row.rise, 8 * 0x1p-23F, kTopCode * 0x1p-23F) * ptx::reciprocal(slope_);
    const float reach = __fmul_rz(__saturatef(share), 0x1p23F * kOne);
    shift_ = __float_as_int(reach) - row.peak;
    // What that distance leaves of the peak's code: 0, unless scores are nearly flat or very steep.
    offset_ = fmaf(reach, -slope_, fmaf(row.rise, 8 * kOne, kTopCode * kOne));
  }

  template <bool Edge>
  FOVEAL_DEVICE u32 pack(int a, int b, int c, int d) const {
    return ptx::pack_saturated_bytes(code(a), code(b), code(c), code(d));
  }

 private:
  static constexpr float kOne = 0x1p-149F;  // The float whose bits are the integer 1.

  FOVEAL_DEVICE int code(int score) const {
    // The factor moves the addition from the integer unit, which maxima and packing keep busy, to
    // the multiplier: 4% faster on an H100.
    const int distance = score * opaque_one() + shift_;
    return __float_as_int(ptx::fma_saturated(__int_as_float(distance), slope_, offset_));
  }

  float slope_;
  int shift_;
  float offset_;
};

/// As DirectCoder<int>, for scores that are not negative, and so are subnormal floats already. That
/// saves an instruction for each.
class LiftedCoder {
 public:
  /// Of a raw score times its scale. Beyond it a float is too coarse for the codes.
  static constexpr float kMostScore = 0x1p17F;

  LiftedCoder() = default;

  /// The raw score `anchor` is positive, and lies `rise` above the reference.
  FOVEAL_DEVICE LiftedCoder(float anchor, float inverse_anchor, float scale, float rise) {
    const float offset = fmaf(-8 * anchor, scale, fmaf(rise, 8, kTopCode));
    // A subnormal offset is a whole number of codes. A slight tilt makes up the rest at the anchor.
    const float whole = (offset + kIntegerRounder) - kIntegerRounder;
    slope_ = fmaxf(fmaf(8, scale, (offset - whole) * inverse_anchor), kLeastSlope);
    offset_ = whole * 0x1p-149F;
  }

  FOVEAL_DEVICE explicit LiftedCoder(const RowLevels<int>& row)
      : LiftedCoder(row.peak, ptx::reciprocal(row.peak), fminf(row.scale, kMostScale), row.rise) {}

  template <bool Edge>
  FOVEAL_DEVICE u32 pack(int a, int b, int c, int d) const {
    return ptx::pack_saturated_bytes(code(a), code(b), code(c), code(d));
  }

  /// From 0 up, with no limit.
  FOVEAL_DEVICE int code(int score) const {
    return __float_as_int(ptx::fma_saturated(__int_as_float(score), slope_, offset_));
  }

  FOVEAL_DEVICE void pin() { ptx::pin(slope_), ptx::pin(offset_); }

 private:
  /// From here on only the peak has a code, which a larger product would round away.
  static constexpr float kMostScale = 32;
  static constexpr float kLeastSlope = 0x1p-100F;  // A hidden score must stay negative.

  float slope_;
  float offset_;
};

/// Here the integers are subnormal float16, so the conversion rounds and clamps at 0. Nothing
/// clamps above: the reference must be within kMostReference of 0, where its rounding fits the
/// headroom.
template <>
class DirectCoder<float> {
 public:
  static constexpr float kMostReference = 0x1p18F;

  // The slope is rounded up, since 0 would make a NaN of a hidden score.
  FOVEAL_DEVICE explicit DirectCoder(const RowLevels<float>& row)
      : slope_(__fmul_ru(row.scale, 8 * kOne)),
        offset_(fmaf(row.reference, -8 * kOne, kTopCode * kOne)) {}

  /// A NaN may spoil the bytes above its own, which is a NaN in E4M3 too.
  template <bool Edge>
  FOVEAL_DEVICE u32 pack(float a, float b, float c, float d) const {
    return ptx::pack_pair_above_zero(code(a), code(c)) +
           ptx::pack_pair_above_zero(code(b), code(d)) * 256;
  }

 private:
  static constexpr float kOne = 0x1p-24F;  // The float16 whose bits are the integer 1.

  FOVEAL_DEVICE float code(float score) const { return fmaf(score, slope_, offset_); }

  float slope_;
  float offset_;
};

/// Rounds the true weight to the nearest E4M3, which leaves row sums unbiased, but is slower.
class NearestCoder {
 public:
  template <class Raw>
  FOVEAL_DEVICE explicit NearestCoder(const RowLevels<Raw>& row)
      : NearestCoder(row.scale, kTopLog2 - row.reference) {}
  FOVEAL_DEVICE NearestCoder(float scale, float offset) : scale_(scale), offset_(offset) {}

  template <bool Edge, class Raw>
  FOVEAL_DEVICE u32 pack(Raw a, Raw b, Raw c, Raw d) const {
    const auto weight = [&](Raw score) {
      return ptx::exp2(fmaf(Scores<Raw>::template to_float<Edge>(score), scale_, offset_));
    };
    return ptx::pack_e4m3(weight(a), weight(b), weight(c), weight(d));
  }

 private:
  float scale_;
  float offset_;
};

/// As a product's left operand.
template <int Keys>
struct CodedWeights {
  u32 words[Keys / 8];

  template <bool Edge, class Coder, class Raw>
  FOVEAL_DEVICE void fill(int row, const Coder& coder, const Scores<Raw, Keys>& scores) {
    FOVEAL_UNROLL
    for (int run = 0; run < Keys / 16; ++run) {
      const Raw* raw = scores.raw + 8 * run + 2 * row;  // The keys of operand_key().
      words[2 * run + row] = coder.template pack<Edge>(raw[0], raw[1], raw[4], raw[5]);
    }
  }

  /// for_each(keep) is for_each_kept(). V's tallies will miss the dropped weights, which belong in
  /// the row's sum and bring none of V's mean. So this calls count(row, their sum).
  template <class ForEach, class Count>
  FOVEAL_DEVICE void drop(ForEach for_each, Count count) {
    u32 dropped[2] = {};  // Pairs of float16.
    for_each([&](int row, int group, u32 kept) {
      u32& word = words[group / 2 * 2 + row];
      const u32 lost = word & ~__byte_perm(kept, KeyBits::kAll, group % 2 == 0 ? 0x4420 : 0x2044);
      word ^= lost;
      dropped[row] = ptx::add_pair<DType::float16>(
          dropped[row], ptx::unpack_float8<DType::float8_e4m3fn>(u16(lost >> group % 2 * 16)));
    });
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const Channels<DType::float16, 2> pair{dropped[row]};
      count(row, quad_sum(pair[0] + pair[1]));
    }
  }
};

}  // namespace foveal::cuda
