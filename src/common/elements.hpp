// One element at a time from a tensor of any type and strides: for masks, lengths and scales, and
// for kernels that take every layout.
#pragma once

#include "common/portability.hpp"
#include "foveal/dtype.hpp"

namespace foveal {

inline constexpr float kInt8Max = 127;
inline constexpr float kE4m3Max = 448;
inline constexpr float kE5m2Max = 57344;
/// Adding it rounds a small float to nearest-even, and leaves the integer in the sum's low bits.
inline constexpr float kIntegerRounder = 0x1.8p23F;

#ifdef __CUDA_ARCH__
FOVEAL_INLINE float float_from_bits(u32 bits) { return __uint_as_float(bits); }
FOVEAL_INLINE u32 bits_of(float value) { return __float_as_uint(value); }
#else
FOVEAL_INLINE float float_from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
FOVEAL_INLINE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
#endif

FOVEAL_INLINE constexpr int bytes_of(DType floating) {
  if (floating == DType::float32) return 4;
  return floating == DType::float16 || floating == DType::bfloat16 ? 2 : 1;
}

FOVEAL_INLINE float infinity() { return float_from_bits(0x7F800000); }
FOVEAL_INLINE float quiet_nan() { return float_from_bits(0x7FC00000); }
FOVEAL_INLINE bool is_finite(float value) { return (bits_of(value) & 0x7F800000) != 0x7F800000; }

FOVEAL_INLINE float decode_float16(u32 code) {
  const u32 exponent = code >> 10 & 31;
  const u32 moved = (code & 0x7FFF) << 13;
  // A subnormal is its mantissa in units of 2^-24; anything else only changes its exponent's bias.
  const u32 magnitude = exponent == 0    ? bits_of(float(code & 0x3FF) * 0x1p-24F)
                        : exponent == 31 ? moved | 0x7F800000
                                         : moved + (112 << 23);
  return float_from_bits((code & 0x8000) << 16 | magnitude);
}

/// Its bits, one place to the right, are those of a float16 that is 256 times smaller.
FOVEAL_INLINE float decode_e4m3(u32 code) {
  if ((code & 0x7F) == 0x7F) return quiet_nan();
  return 256 * decode_float16((code & 0x80) << 8 | (code & 0x7F) << 7);
}

/// Rounds to nearest-even, as the three below do.
FOVEAL_INLINE u32 shift_rounded(u32 bits, int places) {
  return (bits + (1U << (places - 1)) - 1 + (bits >> places & 1)) >> places;
}

FOVEAL_INLINE u16 encode_bfloat16(float value) {
  const u32 bits = bits_of(value);
  return u16((bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC0 : shift_rounded(bits, 16));
}

FOVEAL_INLINE u16 encode_float16(float value) {
  const u32 magnitude = bits_of(value) & 0x7FFFFFFF;
  if (magnitude > 0x7F800000) return 0x7E00;
  // The spacing of floats above 0.5 is that of float16's subnormals, so adding it rounds to them.
  const u32 code = magnitude < 113U << 23
                       ? bits_of(float_from_bits(magnitude) + 0.5F) - bits_of(0.5F)
                       : smaller(shift_rounded(magnitude - (112U << 23), 13), 0x7C00U);
  return u16(bits_of(value) >> 16 & 0x8000) | u16(code);
}

/// Values beyond the format's largest saturate. It has no branch, so that loops of it vectorise.
template <DType Format>
FOVEAL_INLINE u8 encode_float8(float value) {
  constexpr bool kIsE4m3 = Format == DType::float8_e4m3fn;
  constexpr u32 kRebias = (kIsE4m3 ? 120U : 112U) << 23;
  constexpr float kSubnormalRounder = kIsE4m3 ? 0x1p14F : 0x1p7F;  // Floats above it are so spaced.
  const u32 unsigned_bits = bits_of(value) & 0x7FFFFFFF;
  const u32 magnitude = smaller(unsigned_bits, bits_of(kIsE4m3 ? kE4m3Max : kE5m2Max));
  const u32 subnormal =
      bits_of(float_from_bits(magnitude) + kSubnormalRounder) - bits_of(kSubnormalRounder);
  const u32 normal = shift_rounded(magnitude - kRebias, kIsE4m3 ? 20 : 21);
  const u32 is_subnormal = 0U - u32(magnitude < kRebias + (1U << 23));
  const u32 code =
      (bits_of(value) >> 24 & 0x80) | (subnormal & is_subnormal) | (normal & ~is_subnormal);
  return u8(unsigned_bits > 0x7F800000 ? 0x7F : code);
}

/// For a floating type.
FOVEAL_INLINE float decode(DType dtype, const u8* address) {
  if (dtype == DType::float32) return *reinterpret_cast<const float*>(address);
  if (dtype == DType::float8_e4m3fn) return decode_e4m3(*address);
  if (dtype == DType::float8_e5m2) return decode_float16(u32(*address) << 8);
  const u32 code = *reinterpret_cast<const u16*>(address);
  return dtype == DType::bfloat16 ? float_from_bits(code << 16) : decode_float16(code);
}

/// For float16, bfloat16 or float32.
FOVEAL_INLINE void encode(DType dtype, u8* address, float value) {
  if (dtype == DType::float32) {
    *reinterpret_cast<float*>(address) = value;
  } else {
    *reinterpret_cast<u16*>(address) =
        dtype == DType::bfloat16 ? encode_bfloat16(value) : encode_float16(value);
  }
}

/// A four-axis tensor, or the absence of one. An axis of one element has a stride of 0, so it
/// broadcasts. A plan makes it without an address.
struct ElementView {
  u8* data = nullptr;
  i64 stride_bytes[4] = {};
  DType dtype = DType::float32;
  bool present = false;

  [[nodiscard]] FOVEAL_INLINE u8* at(i64 i, i64 j, i64 k, i64 l) const {
    return data +
           (i * stride_bytes[0] + j * stride_bytes[1] + k * stride_bytes[2] + l * stride_bytes[3]);
  }

  [[nodiscard]] FOVEAL_INLINE float number(i64 i, i64 j, i64 k, i64 l) const {
    return decode(dtype, at(i, j, k, l));
  }

  /// Of a [sequences, heads] table.
  [[nodiscard]] FOVEAL_INLINE float of_head(i64 sequence, i64 head, float if_absent) const {
    return present ? number(0, 0, sequence, head) : if_absent;
  }

  /// Of a vector or a matrix of int32 or int64.
  [[nodiscard]] FOVEAL_INLINE i64 integer(i64 index) const { return integer(0, index); }
  [[nodiscard]] FOVEAL_INLINE i64 integer(i64 row, i64 column) const {
    const u8* address = at(0, 0, row, column);
    return dtype == DType::int32 ? *reinterpret_cast<const int*>(address)
                                 : *reinterpret_cast<const i64*>(address);
  }
};

}  // namespace foveal
