// What the preparation kernels, the attention kernel's own Q and the plain quantisers share.
#pragma once

#include "cuda/device/base.cuh"
#include "cuda/device/ptx/math.cuh"

namespace foveal::cuda {

/// Adjacent channels of one token, as they lie in the caller's tensor.
template <DType E, int Count>
struct Channels {
  Vector<u32, Count / 2> pairs;

  FOVEAL_DEVICE float operator[](int channel) const {
    return ptx::unpack_pair<E>(pairs[channel / 2], channel % 2);
  }
};

/// FP8 is widened on the way, without error.
template <DType Input, int Count>
FOVEAL_DEVICE Channels<wide_type(Input), Count> load_channels(const u8* address) {
  Channels<wide_type(Input), Count> channels;
  if constexpr (bytes_of(Input) == 2) {
    channels = load<decltype(channels)>(address);
  } else {
    const auto codes = load<Vector<u32, Count / 4>>(address);
    FOVEAL_UNROLL
    for (int i = 0; i < Count / 2; ++i) {
      channels.pairs[i] = ptx::unpack_float8<Input>(u16(codes[i / 2] >> i % 2 * 16));
    }
  }
  return channels;
}

template <DType Type>
FOVEAL_DEVICE float load_number(const u8* address) {
  if constexpr (Type == DType::float32) {
    return load<float>(address);
  } else {
    return ptx::unpack_pair<Type>(load<u16>(address), 0);
  }
}

/// The extremes of each channel over some tokens. A NaN becomes both.
template <DType E, int Count>
struct ChannelRange {
  Channels<E, Count> low, high;

  FOVEAL_DEVICE ChannelRange() {
    FOVEAL_UNROLL
    for (int i = 0; i < Count / 2; ++i) {
      low.pairs[i] = ptx::pack_pair<E>(infinity(), infinity());
      high.pairs[i] = ptx::pack_pair<E>(-infinity(), -infinity());
    }
  }

  FOVEAL_DEVICE void include(const Channels<E, Count>& token) {
    FOVEAL_UNROLL
    for (int i = 0; i < Count / 2; ++i) {
      low.pairs[i] = ptx::min_pair<E>(low.pairs[i], token.pairs[i]);
      high.pairs[i] = ptx::max_pair<E>(high.pairs[i], token.pairs[i]);
    }
  }
};

/// value = code * step, and code = value * inverse.
struct Quantum {
  float step;
  float inverse;

  /// Maps `reach` to the largest code. Stays finite for a reach of 0, and keeps a NaN.
  FOVEAL_DEVICE Quantum(float reach, float largest_code)
      : step(ptx::max_or_nan(reach * (1 / largest_code), kSmallestNormal)),
        inverse(ptx::reciprocal(step)) {}
};

FOVEAL_DEVICE u32 pack_low_bytes(u32 a, u32 b, u32 c, u32 d) {
  return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410);
}

/// Channels of Q or of centred K, each four mixed by a Hadamard matrix. Dot products only change by
/// a constant factor, but a lone large channel, which would set the INT8 step for all
/// the others, is halved relative to them.
template <int Count>
struct Mixed {
  Vector<float, Count> values;

  template <class Token>
  static FOVEAL_DEVICE Mixed of(const Token& token, const float (&centre)[Count]) {
    // Quartering first keeps the sums within range.
    const auto quarter = [&](int c) { return fmaf(token[c], 0.25F, -0.25F * centre[c]); };
    Mixed mixed;
    FOVEAL_UNROLL
    for (int c = 0; c < Count; c += 4) {
      FOVEAL_UNROLL
      for (int odd = 0; odd < 2; ++odd) {
        const float sign = odd == 0 ? 1 : -1;
        const float left = quarter(c) + sign * quarter(c + 1);
        const float right = quarter(c + 2) + sign * quarter(c + 3);
        mixed.values[c + odd] = left + right;
        mixed.values[c + odd + 2] = left - right;
      }
    }
    return mixed;
  }

  /// The largest magnitude, or NaN.
  FOVEAL_DEVICE float reach() const {
    float largest = fabsf(values[0]);
    FOVEAL_UNROLL
    for (int c = 1; c < Count; ++c) largest = ptx::max_or_nan(largest, fabsf(values[c]));
    return largest;
  }

  /// `inverse` must bring every value within ±127.
  FOVEAL_DEVICE Vector<u32, Count / 4> int8_codes(float inverse) const {
    const auto code = [&](int c) { return bits_of(fmaf(values[c], inverse, kIntegerRounder)); };
    Vector<u32, Count / 4> codes;
    FOVEAL_UNROLL
    for (int c = 0; c < Count; c += 4) {
      codes[c / 4] = pack_low_bytes(code(c), code(c + 1), code(c + 2), code(c + 3));
    }
    return codes;
  }
};

/// Of a Mixed row of Q, whose codes take the sign of the factor on Q·K and whose step takes the
/// rest. Both passes must find the same bits. Rounding towards zero keeps every scale finite.
struct QueryQuantum {
  float inverse;
  float step_log2;

  FOVEAL_DEVICE QueryQuantum(float reach, float sign, float scale_log2) {
    constexpr float kGain = 4;  // q · k over the product of their mixed forms.
    const Quantum quantum(reach, kInt8Max);
    inverse = quantum.inverse * sign;
    step_log2 = __fmul_rz(quantum.step * kGain, scale_log2);
  }
};

/// The factor on q · mean in two parts, so that no product overflows before the result does.
struct EarlyScale {
  float first, last;

  FOVEAL_DEVICE explicit EarlyScale(float scale)
      : first(fabsf(scale) < 1 ? scale : 1), last(fabsf(scale) < 1 ? 1 : scale) {}
};

/// Turns a product of INT8 rows into a score in units of log2. Never 0.
FOVEAL_DEVICE float product_scale(float query_step_log2, float key_step) {
  return __fmaf_rz(query_step_log2, key_step, kSmallestNormal);
}

}  // namespace foveal::cuda
