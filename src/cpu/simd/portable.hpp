// The vector layer in plain C++, and the description of what every such layer provides.
#pragma once

#include <cmath>
#include <cstring>

#include "common/portability.hpp"

namespace foveal::cpu::portable {

inline constexpr int kLanes = 4;

template <class To, class From>
FOVEAL_INLINE To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

// Floats is a vector of 32-bit words: floats, or what a product has packed into their place.
#if defined(__GNUC__)

// The compiler lowers these to SSE2, NEON or scalars. GCC does not vectorise the loops below.
using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));

/// a < b ? then : otherwise
FOVEAL_INLINE Floats if_less(Floats a, Floats b, Floats then, Floats otherwise) {
  return a < b ? then : otherwise;
}

#else

struct Floats {
  float lane[kLanes];

  float& operator[](int i) { return lane[i]; }
  float operator[](int i) const { return lane[i]; }
};

inline Floats operator+(Floats a, Floats b) {
  for (int i = 0; i < kLanes; ++i) a[i] += b[i];
  return a;
}
inline Floats operator-(Floats a, Floats b) {
  for (int i = 0; i < kLanes; ++i) a[i] -= b[i];
  return a;
}
inline Floats operator*(Floats a, Floats b) {
  for (int i = 0; i < kLanes; ++i) a[i] *= b[i];
  return a;
}
inline Floats operator/(Floats a, Floats b) {
  for (int i = 0; i < kLanes; ++i) a[i] /= b[i];
  return a;
}
inline Floats if_less(Floats a, Floats b, Floats then, Floats otherwise) {
  for (int i = 0; i < kLanes; ++i) a[i] = a[i] < b[i] ? then[i] : otherwise[i];
  return a;
}

#endif

template <class Lane>
FOVEAL_INLINE Floats each_lane(Lane value_of) {
  return Floats{value_of(0), value_of(1), value_of(2), value_of(3)};
}

FOVEAL_INLINE Floats splat(float x) { return Floats{x, x, x, x}; }
FOVEAL_INLINE Floats load(const float* from) {
  Floats x;
  std::memcpy(&x, from, sizeof(x));
  return x;
}
FOVEAL_INLINE void store(float* to, Floats x) { std::memcpy(to, &x, sizeof(x)); }
FOVEAL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

/// These two give `b` if either is NaN.
FOVEAL_INLINE Floats max(Floats a, Floats b) { return if_less(b, a, a, b); }
FOVEAL_INLINE Floats min(Floats a, Floats b) { return if_less(a, b, a, b); }

FOVEAL_INLINE Floats abs(Floats x) { return max(splat(0) - x, x); }

FOVEAL_INLINE Floats sqrt(Floats x) {
  return each_lane([&](int i) { return ::sqrtf(x[i]); });
}

FOVEAL_INLINE float largest_lane(Floats x) {
  float largest = x[0];
  for (int i = 1; i < kLanes; ++i) largest = larger(largest, x[i]);
  return largest;
}

/// 2^x for x <= 0, given 2^f on [0, 1]. Exactly 0 below `cutoff`, which is above -126; keeps NaN.
template <class Mantissa>
FOVEAL_INLINE Floats exp2_from(Floats x, float cutoff, Mantissa mantissa) {
  const Floats rounder = splat(0x1.8p23F + 127);  // Leaves a biased exponent in the low bits.
  const Floats biased = (x - splat(0.5F - 0x1p-25F)) + rounder;
  u32 bits[kLanes];
  std::memcpy(bits, &biased, sizeof(bits));
  for (u32& word : bits) word <<= 23;
  Floats power;
  std::memcpy(&power, bits, sizeof(power));
  return if_less(x, splat(cutoff), splat(0), mantissa(x - (biased - rounder)) * power);
}

FOVEAL_INLINE void transpose(Floats (&rows)[kLanes]) {
  for (int i = 0; i < kLanes; ++i) {
    for (int j = 0; j < i; ++j) {
      const float upper = rows[j][i];
      rows[j][i] = rows[i][j];
      rows[i][j] = upper;
    }
  }
}

template <class Widen>
FOVEAL_INLINE Floats load_halves(const void* from, Widen widen) {
  u16 halves[kLanes];
  std::memcpy(halves, from, sizeof(halves));
  return each_lane([&](int i) { return widen(u32{halves[i]}); });
}

template <class Narrow>
FOVEAL_INLINE void store_halves(void* to, Floats x, Narrow narrow) {
  u16 halves[kLanes];
  for (int i = 0; i < kLanes; ++i) halves[i] = static_cast<u16>(narrow(same_bits<u32>(x[i])));
  std::memcpy(to, halves, sizeof(halves));
}

inline constexpr u32 kInfinityBits = 0x7F800000;

FOVEAL_INLINE Floats load_bfloat16(const void* from) {
  return load_halves(from, [](u32 half) { return same_bits<float>(half << 16); });
}

/// Stores round to nearest, ties to even.
FOVEAL_INLINE void store_bfloat16(void* to, Floats x) {
  store_halves(to, x, [](u32 bits) {
    return (bits << 1 >> 1) > kInfinityBits ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  });
}

inline constexpr u32 kFloat16Rebias = (127 - 15) << 23;

FOVEAL_INLINE Floats load_float16(const void* from) {
  return load_halves(from, [](u32 half) {
    const u32 magnitude = half & 0x7FFF;
    u32 bits = (magnitude << 13) + kFloat16Rebias;
    if (magnitude >= 0x7C00) bits |= kInfinityBits;
    if (magnitude < 0x0400) bits = same_bits<u32>(static_cast<float>(magnitude) * 0x1p-24F);
    return same_bits<float>(bits | (half & 0x8000) << 16);
  });
}

FOVEAL_INLINE void store_float16(void* to, Floats x) {
  store_halves(to, x, [](u32 bits) {
    const u32 sign = bits >> 16 & 0x8000;
    const u32 magnitude = bits << 1 >> 1;
    const auto value = same_bits<float>(magnitude);
    if (magnitude > kInfinityBits) return sign | 0x7E00;
    if (value >= 0x1p16F) return sign | 0x7C00;
    // Floats from 0.5 up are spaced as FP16's subnormals are, so the addition rounds.
    if (value < 0x1p-14F) return sign | (same_bits<u32>(value + 0.5F) & 0x7FF);
    return sign | (magnitude - kFloat16Rebias + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  });
}

FOVEAL_INLINE Floats load_int8(const void* from) {
  return each_lane(
      [&](int i) { return static_cast<float>(static_cast<const signed char*>(from)[i]); });
}

/// The unsigned 4-bit codes from `first` on, of the 16 in two 32-bit words.
FOVEAL_INLINE Floats load_nibbles(const void* words, int first) {
  u32 word = 0;
  std::memcpy(&word, static_cast<const u8*>(words) + first / 8 * 4, sizeof(word));
  return each_lane([&](int i) { return static_cast<float>(word >> 4 * (first % 8 + i) & 15); });
}

/// Unsigned integers, for dropout's generator.
struct Words {
  u32 lane[kLanes];
};

FOVEAL_INLINE Words operator^(Words a, Words b) {
  for (int i = 0; i < kLanes; ++i) a.lane[i] ^= b.lane[i];
  return a;
}
FOVEAL_INLINE Words splat_word(u32 x) { return {x, x, x, x}; }
FOVEAL_INLINE Words load_words(const u32* from) { return {from[0], from[1], from[2], from[3]}; }

FOVEAL_INLINE void multiply_wide(Words x, u32 factor, Words& high, Words& low) {
  for (int i = 0; i < kLanes; ++i) {
    const u64 product = u64{x.lane[i]} * factor;
    high.lane[i] = static_cast<u32>(product >> 32);
    low.lane[i] = static_cast<u32>(product);
  }
}

/// The number in the low (0) or the high (1) 16 bits.
FOVEAL_INLINE Floats half_of(Words x, int half) {
  return each_lane([&](int i) { return static_cast<float>(x.lane[i] >> 16 * half & 0xFFFF); });
}

/// A product is one number format and the instructions that multiply it; see tiled/multiply.hpp.
struct Float32Product {
  static constexpr int kGroup = 1;   ///< Terms of a sum that share a word.
  static constexpr int kRows = 4;    ///< The register tile: broadcast rows,
  static constexpr int kStrips = 2;  ///< by vectors of queries.
  /// Whether a Sum is two 16-bit halves, which widen() must add up before they overflow.
  static constexpr bool kSplitSums = false;
  using Sum = Floats;

  static FOVEAL_INLINE Floats pack(const Floats (&terms)[kGroup]) { return terms[0]; }
  /// Packs neighbouring lanes instead, into kLanes / kGroup words. For floating formats only.
  static FOVEAL_INLINE void store_lanes(float* words, Floats terms) { store(words, terms); }
  static FOVEAL_INLINE Sum as_sum(Floats bits) { return bits; }
  static FOVEAL_INLINE Sum step(Sum sum, Floats strip, Floats row) {
    return multiply_add(strip, row, sum);
  }
  static FOVEAL_INLINE Floats to_floats(Sum sum) { return sum; }
};

/// Integer codes, held in floats because compilers vectorise those reliably. An integer product
/// multiplies unsigned strips by signed rows, and packs from floats that hold 2^23 + code.
template <int kZeroCode>
struct IntegerProduct : Float32Product {
  static FOVEAL_INLINE Floats pack(const Floats (&terms)[kGroup]) {
    return terms[0] - splat(0x1p23F);
  }
  /// Takes the middle of the unsigned range off every code in a word.
  static FOVEAL_INLINE Floats to_signed(Floats word) { return word - splat(kZeroCode); }
  /// The word from which a sum must start in order to cancel `sum`.
  static FOVEAL_INLINE Floats negated(Sum sum) { return splat(0) - sum; }
};

using Int8Product = IntegerProduct<128>;
using FullInt8Product = Int8Product;  ///< One whose sums set no limit on its codes.
using Int16Product = IntegerProduct<32768>;
using BFloat16Product = void;

}  // namespace foveal::cpu::portable
