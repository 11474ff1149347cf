// The arithmetic of the plain quantisers. Every step is one IEEE operation, in a fixed order, so
// that all devices find the same bits.
#pragma once

#include "common/elements.hpp"

namespace foveal {

/// A product that is never fused with a following sum. Host code needs -ffp-contract=off for that.
FOVEAL_INLINE float unfused_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

FOVEAL_INLINE bool is_nan(float value) { return value != value; }  // NOLINT(misc-redundant-*)
FOVEAL_INLINE float magnitude_of(float x) { return float_from_bits(bits_of(x) & 0x7FFFFFFF); }
FOVEAL_INLINE float larger_or_nan(float a, float b) { return a > b || is_nan(a) ? a : b; }
FOVEAL_INLINE float smaller_or_nan(float a, float b) { return a < b || is_nan(a) ? a : b; }

/// For float16, bfloat16 or float32.
FOVEAL_INLINE float rounded_to(DType dtype, float value) {
  if (dtype == DType::float16) return decode_float16(encode_float16(value));
  return dtype == DType::bfloat16 ? float_from_bits(u32(encode_bfloat16(value)) << 16) : value;
}

/// A floor under a largest magnitude, just high enough to keep a scale and its inverse normal.
inline constexpr float kLeastReach = 0x1p-100F;

/// Each run of 2^run_log2 tokens is dealt into 2^sets_log2 groups.
struct TokenGroups {
  int run_log2;
  int sets_log2;

  /// At the start of a run, also the number of groups before it.
  [[nodiscard]] FOVEAL_INLINE int of(int token) const {
    return (token >> run_log2 << sets_log2) + ((token & 7) >> (3 - sets_log2));
  }
};

/// The scale of one group, under either Int8Rule.
template <bool Triton>
class Int8Scale {
 public:
  /// What is encoded. `round` rounds to the input's type.
  template <class Round>
  static FOVEAL_INLINE float prepared(float x, float mean, float multiplier, Round round) {
    return unfused_product(Triton ? round(x - mean) : x - mean, multiplier);
  }

  /// `reach` is the largest prepared magnitude.
  FOVEAL_INLINE Int8Scale(float reach, TokenGroups groups)
      : reach_(larger_or_nan(reach, Triton ? kLeastReach : kEpsilon)),
        step_(reach_ / kInt8Max + (Triton && groups.sets_log2 > 0 ? kEpsilon : 0)),
        inverse_(kInt8Max / reach_) {}

  [[nodiscard]] FOVEAL_INLINE float step() const { return step_; }

  /// If not, the codes are 0, and code() may not be called.
  [[nodiscard]] FOVEAL_INLINE bool is_usable() const { return is_finite(reach_); }

  /// In the low byte.
  [[nodiscard]] FOVEAL_INLINE u32 code(float value) const {
    if constexpr (Triton) {
      const float steps = value / step_;
      return u32(int(steps + (steps < 0 ? -0.5F : 0.5F)));
    } else {
      return bits_of(unfused_product(value, inverse_) + kIntegerRounder);
    }
  }

 private:
  static constexpr float kEpsilon = 1e-7F;

  float reach_, step_, inverse_;
};

/// The scale of some channels of one token, which travels as a bfloat16.
class ParcelScale {
 public:
  /// Rounding takes less than 0.5 / 127 off the step, so no code passes 127.
  FOVEAL_INLINE explicit ParcelScale(float reach)
      : step_(rounded_to(DType::bfloat16, larger_or_nan(reach, kLeastReach) / kInt8Max)),
        inverse_(1 / step_) {}

  [[nodiscard]] FOVEAL_INLINE float step() const { return step_; }

  /// In the low byte. Under a step that is not finite it is 0, and stands for NaN.
  [[nodiscard]] FOVEAL_INLINE u32 code(float value) const {
    return is_finite(step_) ? bits_of(unfused_product(value, inverse_) + kIntegerRounder) : 0;
  }

  /// Half a step could carry the largest numbers of `dtype` to infinity.
  static FOVEAL_INLINE float number(float code, float step, float mean, DType dtype) {
    const float limit = dtype == DType::float16    ? 0x1.FFCp15F
                        : dtype == DType::bfloat16 ? 0x1.FEp127F
                                                   : 0x1.FFFFFEp127F;
    return smaller_or_nan(larger_or_nan(unfused_product(code, step) + mean, -limit), limit);
  }

 private:
  float step_, inverse_;
};

/// One channel over some tokens.
struct alignas(16) ChannelStatistics {
  /// A head is cut into spans. Lane i adds up tokens i, i + kLanes, ... of a span; then the lanes
  /// are added in turn; then the spans, as doubles.
  static constexpr int kSpanTokens = 512;
  static constexpr int kLanes = 16;
  /// On each term, so that the sum of a span cannot overflow.
  static constexpr float kWeight = 0.5F / kSpanTokens;

  float weighted_sum, low, high;

  static FOVEAL_INLINE ChannelStatistics of_nothing() { return {0, infinity(), -infinity()}; }
  static FOVEAL_INLINE ChannelStatistics of(float x) { return {unfused_product(x, kWeight), x, x}; }

  FOVEAL_INLINE void include(const ChannelStatistics& other) {
    weighted_sum += other.weighted_sum;
    low = smaller_or_nan(low, other.low);
    high = larger_or_nan(high, other.high);
  }

  [[nodiscard]] FOVEAL_INLINE float reach_from(float centre) const {
    return larger_or_nan(magnitude_of(high - centre), magnitude_of(low - centre));
  }
};

struct alignas(8) Fp8Channel {
  float mean, inverse;

  [[nodiscard]] FOVEAL_INLINE float scaled(float x) const {
    return unfused_product(x - mean, inverse);
  }
};

FOVEAL_INLINE float power_of_two_scale(float reach) {
  constexpr float kLimit = 512;
  if (is_nan(reach)) return reach;
  return float_from_bits((bits_of(larger(reach, kLimit) / kLimit) + 0x7FFFFF) & 0x7F800000);
}

/// `round` rounds to the input's type.
template <class Round>
FOVEAL_INLINE float normalized(float x, float mean, float scale, Round round) {
  return round(x - mean) / scale;
}

}  // namespace foveal
