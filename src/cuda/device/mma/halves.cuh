// From 16-bit numbers of any size to float16, by a power of two that suits a few of them at a time.
#pragma once

#include "cuda/device/codes.cuh"
#include "cuda/device/fragment.cuh"

namespace foveal::cuda::mma {

/// The largest exponent that float16 has.
inline constexpr int kHalfTopExponent = 15;

/// Infinities and NaN stay what they are under any scale, so they have no say in it.
template <DType E>
FOVEAL_DEVICE float finite_reach(float reach, const Channels<E, 8>& numbers) {
  FOVEAL_UNROLL
  for (int c = 0; c < 8; ++c) reach = fmaxf(reach, fmaf(numbers[c], 0, fabsf(numbers[c])));
  return reach;
}

/// Brings numbers up to `reach` below 2^top_exponent. Those that are then above 2^-14 lose nothing.
struct HalfScale {
  float factor, inverse;

  FOVEAL_DEVICE HalfScale(float reach, int top_exponent) {
    const u32 exponent = clamped(253 + top_exponent - int(bits_of(reach) >> 23), 1, 253);
    factor = float_from_bits(exponent << 23);
    inverse = float_from_bits((254 - exponent) << 23);
  }
};

template <DType E>
FOVEAL_DEVICE Channels<DType::float16, 8> in_halves(const Channels<E, 8>& numbers, float factor) {
  float scaled[8];
  FOVEAL_UNROLL
  for (int c = 0; c < 8; ++c) scaled[c] = numbers[c] * factor;
  return as_channels<DType::float16, 8>(scaled);
}

}  // namespace foveal::cuda::mma
