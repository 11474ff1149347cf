// The rules of quantisation, shared by the preparation kernels and the attention kernel's own Q.
#pragma once

#include "cuda/device/base.cuh"
#include "cuda/device/ptx/math.cuh"

namespace foveal::cuda {

inline constexpr float kInt8Max = 127;
inline constexpr float kE4m3Max = 448;

/// Adjacent channels of one token, as they lie in the caller's tensor.
template <Element E, int Count>
struct Channels {
  Vector<u32, Count / 2> pairs;

  FOVEAL_DEVICE float operator[](int channel) const {
    return ptx::unpack_pair<E>(pairs[channel / 2], channel % 2);
  }
};

/// The extremes of each channel over some tokens. A NaN becomes both.
template <Element E, int Count>
struct ChannelRange {
  Channels<E, Count> low, high;

  FOVEAL_DEVICE explicit ChannelRange(const Channels<E, Count>& first) : low(first), high(first) {}

  FOVEAL_DEVICE void include(const Channels<E, Count>& token) {
    FOVEAL_UNROLL
    for (int i = 0; i < Count / 2; ++i) {
      low.pairs[i] = ptx::min_pair<E>(low.pairs[i], token.pairs[i]);
      high.pairs[i] = ptx::max_pair<E>(high.pairs[i], token.pairs[i]);
    }
  }
};

/// The largest distance of any value in [low, high] from `centre`.
FOVEAL_DEVICE float reach_from(float centre, float low, float high) {
  return ptx::max_or_nan(fabsf(high - centre), fabsf(centre - low));
}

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

/// The INT8 codes of value_of(0) to value_of(Count - 1), which `inverse` must bring within ±127.
template <int Count, class ValueOf>
FOVEAL_DEVICE Vector<u32, Count / 4> int8_codes(float inverse, ValueOf value_of) {
  // Adding 1.5 * 2^23 rounds to nearest-even, and leaves the integer in the low bits.
  const auto code = [&](int i) { return __float_as_uint(fmaf(value_of(i), inverse, 0x1.8p23F)); };
  Vector<u32, Count / 4> codes;
  FOVEAL_UNROLL
  for (int i = 0; i < Count; i += 4) {
    codes[i / 4] = pack_low_bytes(code(i), code(i + 1), code(i + 2), code(i + 3));
  }
  return codes;
}

}  // namespace foveal::cuda
