// The vector layer for AVX2 with FMA and F16C. portable.hpp describes each operation.
#pragma once

#include <immintrin.h>

#include "common/portability.hpp"

namespace foveal::cpu::avx2 {

inline constexpr int kLanes = 8;

using Floats = float __attribute__((vector_size(32)));
using Words = u32 __attribute__((vector_size(32)));
using Halves = u16 __attribute__((vector_size(32)));

template <class To, class From>
FOVEAL_INLINE To as(From bits) {
  return reinterpret_cast<To>(bits);
}

FOVEAL_INLINE Floats splat(float x) { return _mm256_set1_ps(x); }
FOVEAL_INLINE Floats load(const float* from) { return _mm256_loadu_ps(from); }
FOVEAL_INLINE void store(float* to, Floats x) { _mm256_storeu_ps(to, x); }
FOVEAL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
FOVEAL_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
FOVEAL_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
FOVEAL_INLINE Floats abs(Floats x) { return _mm256_andnot_ps(splat(-0.0F), x); }
FOVEAL_INLINE Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }

FOVEAL_INLINE Floats if_less(Floats a, Floats b, Floats then, Floats otherwise) {
  return _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
}

FOVEAL_INLINE float largest_lane(Floats x) {
  x = max(x, _mm256_permute2f128_ps(x, x, 1));
  x = max(x, _mm256_permute_ps(x, 0x4E));
  return max(x, _mm256_permute_ps(x, 0xB1))[0];
}

template <class Mantissa>
FOVEAL_INLINE Floats exp2_from(Floats x, float cutoff, Mantissa mantissa) {
  const Floats whole = _mm256_floor_ps(x);
  const auto power = as<Floats>(as<Words>(whole + splat(0x1.8p23F + 127)) << 23);
  return _mm256_andnot_ps(_mm256_cmp_ps(x, splat(cutoff), _CMP_LT_OQ), mantissa(x - whole) * power);
}

FOVEAL_INLINE void transpose(Floats (&rows)[kLanes]) {
  Floats quads[kLanes];
  for (int i = 0; i < kLanes; i += 4) {
    const Floats low01 = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    const Floats high01 = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    const Floats low23 = _mm256_unpacklo_ps(rows[i + 2], rows[i + 3]);
    const Floats high23 = _mm256_unpackhi_ps(rows[i + 2], rows[i + 3]);
    quads[i] = _mm256_shuffle_ps(low01, low23, 0x44);
    quads[i + 1] = _mm256_shuffle_ps(low01, low23, 0xEE);
    quads[i + 2] = _mm256_shuffle_ps(high01, high23, 0x44);
    quads[i + 3] = _mm256_shuffle_ps(high01, high23, 0xEE);
  }
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

FOVEAL_INLINE Floats load_bfloat16(const void* from) {
  const __m256i words = _mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from)));
  return as<Floats>(as<Words>(words) << 16);
}

FOVEAL_INLINE void store_bfloat16(void* to, Floats x) {
  const auto bits = as<Words>(x);
  const auto rounded = as<Floats>(bits + 0x7FFF + (bits >> 16 & 1));
  const Floats is_nan = _mm256_cmp_ps(x, x, _CMP_UNORD_Q);
  const auto words = as<__m256i>(as<Words>(_mm256_or_ps(rounded, is_nan)) >> 16);
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm_packus_epi32(_mm256_castsi256_si128(words),
                                                               _mm256_extracti128_si256(words, 1)));
}

FOVEAL_INLINE Floats load_float16(const void* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}

FOVEAL_INLINE void store_float16(void* to, Floats x) {
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

FOVEAL_INLINE Floats load_int8(const void* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
}

FOVEAL_INLINE Floats load_nibbles(const void* words, int first) {
  const __m128i word = _mm_loadu_si32(static_cast<const u8*>(words) + first / 2);
  const auto spread = as<Words>(_mm256_broadcastd_epi32(word));
  return _mm256_cvtepi32_ps(as<__m256i>(spread >> Words{0, 4, 8, 12, 16, 20, 24, 28} & 15));
}

FOVEAL_INLINE Words splat_word(u32 x) { return Words{} + x; }
FOVEAL_INLINE Words load_words(const u32* from) {
  return as<Words>(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

FOVEAL_INLINE void multiply_wide(Words x, u32 factor, Words& high, Words& low) {
  const auto factors = as<__m256i>(splat_word(factor));
  const __m256i even = _mm256_mul_epu32(as<__m256i>(x), factors);
  const __m256i odd = _mm256_mul_epu32(_mm256_srli_epi64(as<__m256i>(x), 32), factors);
  high = as<Words>(_mm256_blend_epi32(_mm256_srli_epi64(even, 32), odd, 0xAA));
  low = as<Words>(_mm256_blend_epi32(even, _mm256_slli_epi64(odd, 32), 0xAA));
}

FOVEAL_INLINE Floats half_of(Words x, int half) {
  return _mm256_cvtepi32_ps(as<__m256i>(half == 0 ? x & 0xFFFF : x >> 16));
}

/// Keeps the compiler from regrouping a chain of integer additions, which spills the tile.
template <class Sum>
FOVEAL_INLINE Sum pinned(Sum sum) {
  asm("" : "+x"(sum));
  return sum;
}

struct Float32Product {
  static constexpr int kGroup = 1;
  static constexpr int kRows = 4;
  static constexpr int kStrips = 3;
  static constexpr bool kSplitSums = false;
  using Sum = Floats;

  static FOVEAL_INLINE Floats pack(const Floats (&terms)[kGroup]) { return terms[0]; }
  static FOVEAL_INLINE void store_lanes(float* words, Floats terms) { store(words, terms); }
  static FOVEAL_INLINE Sum as_sum(Floats bits) { return bits; }
  /// The tile takes all 16 registers. Given the intrinsic, GCC 12 loads the strips again for each
  /// row.
  static FOVEAL_INLINE Sum step(Sum sum, Floats strip, Floats row) {
    asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(strip), "x"(row));
    return sum;
  }
  static FOVEAL_INLINE Floats to_floats(Sum sum) { return sum; }
};

/// The bits of 2^23, which packing shifts out of every term but the first.
inline constexpr u32 kRounderBits = 0x4B000000;

struct Int16Product {
  static constexpr int kGroup = 2;
  static constexpr int kRows = 4;
  static constexpr int kStrips = 2;
  static constexpr bool kSplitSums = false;
  using Sum = Words;

  static FOVEAL_INLINE Floats pack(const Floats (&terms)[kGroup]) {
    return as<Floats>(
        _mm256_blend_epi16(as<__m256i>(terms[0]), as<__m256i>(as<Words>(terms[1]) << 16), 0xAA));
  }
  static FOVEAL_INLINE Floats to_signed(Floats word) {
    return as<Floats>(as<Words>(word) ^ 0x80008000);
  }
  static FOVEAL_INLINE Sum as_sum(Floats bits) { return as<Sum>(bits); }
  static FOVEAL_INLINE Sum step(Sum sum, Floats strip, Floats row) {
    return pinned(sum + as<Sum>(_mm256_madd_epi16(as<__m256i>(strip), as<__m256i>(row))));
  }
  static FOVEAL_INLINE Floats to_floats(Sum sum) { return _mm256_cvtepi32_ps(as<__m256i>(sum)); }
};

/// Widening after every vpmaddubsw would be no faster than 16-bit codes. So sums stay in 16 bits
/// for several steps, and the quantisers choose scales under which they cannot overflow.
struct Int8Product {
  static constexpr int kGroup = 4;
  static constexpr int kRows = 4;
  static constexpr int kStrips = 2;
  static constexpr bool kSplitSums = true;
  using Sum = Halves;
  using Total = Words;

  static FOVEAL_INLINE Floats pack(const Floats (&terms)[kGroup]) {
    return as<Floats>(as<Words>(terms[0]) ^ kRounderBits ^ as<Words>(terms[1]) << 8 ^
                      as<Words>(terms[2]) << 16 ^ as<Words>(terms[3]) << 24);
  }
  static FOVEAL_INLINE Floats to_signed(Floats word) {
    return as<Floats>(as<Words>(word) ^ 0x80808080);
  }
  static FOVEAL_INLINE Sum as_sum(Floats bits) { return as<Sum>(bits); }
  static FOVEAL_INLINE Floats negated(Sum sum) { return as<Floats>(-sum); }
  static FOVEAL_INLINE Sum step(Sum sum, Floats strip, Floats row) {
    return pinned(sum + as<Sum>(_mm256_maddubs_epi16(as<__m256i>(strip), as<__m256i>(row))));
  }
  static FOVEAL_INLINE Total widen(Sum sum) {
    return as<Total>(_mm256_madd_epi16(as<__m256i>(sum), _mm256_set1_epi16(1)));
  }
  static FOVEAL_INLINE Floats to_floats(Total total) {
    return _mm256_cvtepi32_ps(as<__m256i>(total));
  }
};

/// 8-bit codes held in 16 bits: slower than Int8Product, but free to use their whole range.
struct FullInt8Product : Int16Product {
  static FOVEAL_INLINE Floats to_signed(Floats word) { return as<Floats>(as<Halves>(word) - 128); }
  static FOVEAL_INLINE Floats negated(Sum sum) { return as<Floats>(-sum); }
};

using BFloat16Product = void;

}  // namespace foveal::cpu::avx2
