// Arithmetic and conversions that CUDA C++ offers only through headers that NVRTC lacks. A GPU
// without the instruction gets the same result by other means.
#pragma once

#include "cuda/device/base.cuh"
#include "cuda/device/operands.hpp"

namespace foveal::cuda::ptx {

FOVEAL_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FOVEAL_DEVICE float log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FOVEAL_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Unlike fmaxf, returns NaN if either is NaN.
FOVEAL_DEVICE float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a || b != b ? quiet_nan() : fmaxf(a, b);
#endif
}

FOVEAL_DEVICE float min_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a || b != b ? quiet_nan() : fminf(a, b);
#endif
}

/// a * b + c clamped to [0, 1], NaN giving 0. Keeps subnormals, which its callers rely on.
FOVEAL_DEVICE float fma_saturated(float a, float b, float c) {
  asm("fma.rn.sat.f32 %0, %0, %1, %2;" : "+f"(a) : "f"(b), "f"(c));
  return a;
}

// A "pair" is two 16-bit numbers in a register, the first in the low half.

template <DType E>
FOVEAL_DEVICE u32 pack_pair(float first, float second) {
  u32 pair;
#if __CUDA_ARCH__ >= 800
  if constexpr (E == DType::float16) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  }
#else
  if constexpr (E == DType::float16) {
    asm("{ .reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2;\n"
        "mov.b32 %0, {low, high}; }"
        : "=r"(pair)
        : "f"(first), "f"(second));
  } else {
    pair = encode_bfloat16(first) | u32(encode_bfloat16(second)) << 16;
  }
#endif
  return pair;
}

/// In float16, with 0 in place of a negative number. A NaN has all bits but the sign set.
FOVEAL_DEVICE u32 pack_pair_above_zero(float first, float second) {
  u32 pair;
  asm("cvt.rn.relu.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

template <DType E>
FOVEAL_DEVICE float unpack_pair(u32 pair, int half) {
  if constexpr (E == DType::float16) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(pair >> 16 * half)));
    return value;
  } else {
    return __uint_as_float(half == 0 ? pair << 16 : pair & 0xFFFF0000);
  }
}

/// The last two arguments are the first GPUs that have the instruction.
#define FOVEAL_PAIR_OPERATION(name, instruction, in_floats, float16_sm, bfloat16_sm) \
  template <DType E>                                                                 \
  FOVEAL_DEVICE u32 name(u32 a, u32 b) {                                             \
    if constexpr (kSm < (E == DType::float16 ? float16_sm : bfloat16_sm)) {          \
      const auto half = [&](int i) {                                                 \
        const float x = unpack_pair<E>(a, i), y = unpack_pair<E>(b, i);              \
        return in_floats;                                                            \
      };                                                                             \
      a = pack_pair<E>(half(0), half(1));                                            \
    } else if constexpr (E == DType::float16) {                                      \
      asm(instruction ".f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));                      \
    } else {                                                                         \
      asm(instruction ".bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));                     \
    }                                                                                \
    return a;                                                                        \
  }
FOVEAL_PAIR_OPERATION(min_pair, "min.NaN", min_or_nan(x, y), 80, 80)
FOVEAL_PAIR_OPERATION(max_pair, "max.NaN", max_or_nan(x, y), 80, 80)
FOVEAL_PAIR_OPERATION(add_pair, "add", x + y, 0, 90)
FOVEAL_PAIR_OPERATION(multiply_pair, "mul", (x)*y, 0, 90)
#undef FOVEAL_PAIR_OPERATION

/// Fills each half with its top bit.
FOVEAL_DEVICE u32 spread_signs(u32 pair) {
  asm("prmt.b32 %0, %0, 0, 0xBB99;" : "+r"(pair));
  return pair;
}

/// The first in the low byte. Values beyond the format's largest saturate.
template <DType Format>
FOVEAL_DEVICE u32 pack_float8(float a, float b, float c, float d) {
  u32 codes;
#define FOVEAL_PACK(pair)                                                  \
  asm("{ .reg .b16 low, high; cvt.rn.satfinite." pair                      \
      " low, %2, %1;\n"                                                    \
      "cvt.rn.satfinite." pair " high, %4, %3; mov.b32 %0, {low, high}; }" \
      : "=r"(codes)                                                        \
      : "f"(a), "f"(b), "f"(c), "f"(d))
  if constexpr (kSm < 89) {
    const auto code = [](float x) -> u32 { return encode_float8<Format>(x); };
    codes = code(a) | code(b) << 8 | code(c) << 16 | code(d) << 24;
  } else if constexpr (Format == DType::float8_e4m3fn) {
    FOVEAL_PACK("e4m3x2.f32");
  } else {
    FOVEAL_PACK("e5m2x2.f32");
  }
#undef FOVEAL_PACK
  return codes;
}

FOVEAL_DEVICE u32 pack_e4m3(float a, float b, float c, float d) {
  return pack_float8<DType::float8_e4m3fn>(a, b, c, d);
}

/// A warp's fragment of an 8 by 8 matrix of 16-bit numbers.
FOVEAL_DEVICE u32 transpose_matrix(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// Two FP8 codes as a pair of float16.
template <DType Format>
FOVEAL_DEVICE u32 unpack_float8(u16 codes) {
  const u32 high_bytes = __byte_perm(codes, 0, 0x1404);
  if constexpr (Format == DType::float8_e5m2) return high_bytes;
#if __CUDA_ARCH__ >= 890
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
#else
  constexpr u32 kSigns = 0x80008000, kTimes256 = 0x5C005C00;  // As in decode_e4m3().
  const u32 magnitudes = high_bytes & ~kSigns;
  return multiply_pair<DType::float16>((high_bytes & kSigns) | magnitudes >> 1, kTimes256) |
         spread_signs(magnitudes + 0x01000100);
#endif
}

/// Four integers clamped to [0, 255], the first in the low byte. Takes two instructions.
FOVEAL_DEVICE u32 pack_saturated_bytes(int a, int b, int c, int d) {
  u32 bytes;
  asm("cvt.pack.sat.u8.s32.b32 %0, %2, %1, 0;" : "=r"(bytes) : "r"(c), "r"(d));
  asm("cvt.pack.sat.u8.s32.b32 %0, %2, %1, %0;" : "+r"(bytes) : "r"(a), "r"(b));
  return bytes;
}

}  // namespace foveal::cuda::ptx
