// The vector layer for AVX-512 with VNNI. portable.hpp describes each operation.
#pragma once

// GCC 12 warns of the deliberately undefined vectors in its own intrinsics (its bug 105593).
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#else
#include <immintrin.h>
#endif

#include "common/portability.hpp"

namespace foveal::cpu::avx512 {

inline constexpr int kLanes = 16;

using Floats = float __attribute__((vector_size(64)));
using Words = u32 __attribute__((vector_size(64)));
using Integers = int __attribute__((vector_size(64)));

template <class To, class From>
FOVEAL_INLINE To as(From bits) {
  return reinterpret_cast<To>(bits);
}

FOVEAL_INLINE Floats splat(float x) { return _mm512_set1_ps(x); }
FOVEAL_INLINE Floats load(const float* from) { return _mm512_loadu_ps(from); }
FOVEAL_INLINE void store(float* to, Floats x) { _mm512_storeu_ps(to, x); }
FOVEAL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
FOVEAL_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
FOVEAL_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
FOVEAL_INLINE Floats abs(Floats x) { return _mm512_abs_ps(x); }
FOVEAL_INLINE Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }
FOVEAL_INLINE float largest_lane(Floats x) { return _mm512_reduce_max_ps(x); }

FOVEAL_INLINE Floats if_less(Floats a, Floats b, Floats then, Floats otherwise) {
  return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), otherwise, then);
}

template <class Mantissa>
FOVEAL_INLINE Floats exp2_from(Floats x, float cutoff, Mantissa mantissa) {
  const Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  const __mmask16 kept = _mm512_cmp_ps_mask(x, splat(cutoff), _CMP_NLT_UQ);
  return _mm512_maskz_scalef_ps(kept, mantissa(fraction), x);
}

FOVEAL_INLINE void transpose(Floats (&rows)[kLanes]) {
  Floats quads[kLanes];
  for (int i = 0; i < kLanes; i += 4) {
    const Floats low01 = _mm512_unpacklo_ps(rows[i], rows[i + 1]);
    const Floats high01 = _mm512_unpackhi_ps(rows[i], rows[i + 1]);
    const Floats low23 = _mm512_unpacklo_ps(rows[i + 2], rows[i + 3]);
    const Floats high23 = _mm512_unpackhi_ps(rows[i + 2], rows[i + 3]);
    quads[i] = _mm512_shuffle_ps(low01, low23, 0x44);
    quads[i + 1] = _mm512_shuffle_ps(low01, low23, 0xEE);
    quads[i + 2] = _mm512_shuffle_ps(high01, high23, 0x44);
    quads[i + 3] = _mm512_shuffle_ps(high01, high23, 0xEE);
  }
  for (int i = 0; i < 4; ++i) {
    const Floats even01 = _mm512_shuffle_f32x4(quads[i], quads[i + 4], 0x88);
    const Floats odd01 = _mm512_shuffle_f32x4(quads[i], quads[i + 4], 0xDD);
    const Floats even23 = _mm512_shuffle_f32x4(quads[i + 8], quads[i + 12], 0x88);
    const Floats odd23 = _mm512_shuffle_f32x4(quads[i + 8], quads[i + 12], 0xDD);
    rows[i] = _mm512_shuffle_f32x4(even01, even23, 0x88);
    rows[i + 4] = _mm512_shuffle_f32x4(odd01, odd23, 0x88);
    rows[i + 8] = _mm512_shuffle_f32x4(even01, even23, 0xDD);
    rows[i + 12] = _mm512_shuffle_f32x4(odd01, odd23, 0xDD);
  }
}

FOVEAL_INLINE Floats load_bfloat16(const void* from) {
  const __m256i halves = _mm256_loadu_si256(static_cast<const __m256i*>(from));
  return as<Floats>(as<Words>(_mm512_cvtepu16_epi32(halves)) << 16);
}

/// Not vcvtneps2bf16, which flushes subnormal results to zero.
FOVEAL_INLINE void store_bfloat16(void* to, Floats x) {
  const auto bits = as<Words>(x);
  const auto rounded = as<__m512i>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
  const __m512i words = _mm512_mask_blend_epi32(_mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q), rounded,
                                                _mm512_set1_epi32(0x7FC0));
  _mm256_storeu_si256(static_cast<__m256i*>(to), _mm512_cvtepi32_epi16(words));
}

FOVEAL_INLINE Floats load_float16(const void* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(from)));
}

FOVEAL_INLINE void store_float16(void* to, Floats x) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

FOVEAL_INLINE Floats load_int8(const void* from) {
  return _mm512_cvtepi32_ps(
      _mm512_cvtepi8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from))));
}

FOVEAL_INLINE Floats load_nibbles(const void* words, int /*first*/) {
  const __m512i pair = _mm512_castsi128_si512(_mm_loadu_si64(words));
  const Integers lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const auto spread = as<Integers>(_mm512_permutexvar_epi32(as<__m512i>(lanes >> 3), pair));
  return _mm512_cvtepi32_ps(as<__m512i>(spread >> (lanes & 7) * 4 & 15));
}

FOVEAL_INLINE Words splat_word(u32 x) { return Words{} + x; }
FOVEAL_INLINE Words load_words(const u32* from) { return as<Words>(_mm512_loadu_si512(from)); }

FOVEAL_INLINE void multiply_wide(Words x, u32 factor, Words& high, Words& low) {
  const auto factors = as<__m512i>(splat_word(factor));
  const __m512i even = _mm512_mul_epu32(as<__m512i>(x), factors);
  const __m512i odd = _mm512_mul_epu32(_mm512_srli_epi64(as<__m512i>(x), 32), factors);
  high = as<Words>(_mm512_mask_blend_epi32(0xAAAA, _mm512_srli_epi64(even, 32), odd));
  low = as<Words>(_mm512_mask_blend_epi32(0xAAAA, even, _mm512_slli_epi64(odd, 32)));
}

FOVEAL_INLINE Floats half_of(Words x, int half) {
  return _mm512_cvtepi32_ps(as<__m512i>(half == 0 ? x & 0xFFFF : x >> 16));
}

/// 24 sums, 3 strips and a broadcast row take 28 of the 32 registers.
template <class SumType>
struct RegisterTile {
  static constexpr int kRows = 8;
  static constexpr int kStrips = 3;
  static constexpr bool kSplitSums = false;
  using Sum = SumType;

  static FOVEAL_INLINE Sum as_sum(Floats bits) { return as<Sum>(bits); }
  static FOVEAL_INLINE Floats to_floats(Sum sum) { return __builtin_convertvector(sum, Floats); }
};

struct Float32Product : RegisterTile<Floats> {
  static constexpr int kGroup = 1;

  static FOVEAL_INLINE Floats pack(const Floats (&terms)[kGroup]) { return terms[0]; }
  static FOVEAL_INLINE void store_lanes(float* words, Floats terms) { store(words, terms); }
  static FOVEAL_INLINE Sum step(Sum sum, Floats strip, Floats row) {
    return multiply_add(strip, row, sum);
  }
};

/// Only this needs the BF16 extension, which a processor may lack.
struct BFloat16Product : RegisterTile<Floats> {
  static constexpr int kGroup = 2;

  /// Rounds to nearest. A value that is BF16 already, NaN included, keeps its bits.
  static FOVEAL_INLINE Floats pack(const Floats (&terms)[kGroup]) {
    return as<Floats>((as<Words>(terms[0]) + 0x8000) >> 16 |
                      ((as<Words>(terms[1]) + 0x8000) & 0xFFFF0000));
  }
  static FOVEAL_INLINE void store_lanes(float* words, Floats terms) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(words), as<__m256i>(_mm512_cvtneps_pbh(terms)));
  }
  static FOVEAL_INLINE Sum step(Sum sum, Floats strip, Floats row) {
    return _mm512_dpbf16_ps(sum, as<__m512bh>(strip), as<__m512bh>(row));
  }
};

/// The bits of 2^23, which packing shifts out of every term but the first.
inline constexpr u32 kRounderBits = 0x4B000000;

// The integer steps are assembly because GCC 12 spills the tile around their intrinsics.
struct Int16Product : RegisterTile<Integers> {
  static constexpr int kGroup = 2;

  static FOVEAL_INLINE Floats pack(const Floats (&terms)[kGroup]) {
    return as<Floats>(as<Words>(terms[0]) ^ kRounderBits ^ as<Words>(terms[1]) << 16);
  }
  static FOVEAL_INLINE Floats to_signed(Floats word) {
    return as<Floats>(as<Words>(word) ^ 0x80008000);
  }
  static FOVEAL_INLINE Sum step(Sum sum, Floats strip, Floats row) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(strip), "v"(row));
    return sum;
  }
};

struct Int8Product : RegisterTile<Integers> {
  static constexpr int kGroup = 4;

  static FOVEAL_INLINE Floats pack(const Floats (&terms)[kGroup]) {
    return as<Floats>(as<Words>(terms[0]) ^ kRounderBits ^ as<Words>(terms[1]) << 8 ^
                      as<Words>(terms[2]) << 16 ^ as<Words>(terms[3]) << 24);
  }
  static FOVEAL_INLINE Floats to_signed(Floats word) {
    return as<Floats>(as<Words>(word) ^ 0x80808080);
  }
  static FOVEAL_INLINE Floats negated(Sum sum) { return as<Floats>(-sum); }
  static FOVEAL_INLINE Sum step(Sum sum, Floats strip, Floats row) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(strip), "v"(row));
    return sum;
  }
};

using FullInt8Product = Int8Product;

}  // namespace foveal::cpu::avx512
