// A warp's matrix products: sums += left · right, where `left` is 16 rows of 32 bytes and `right`
// is 8 columns of 32 bytes. `left` is four matrices of 8 rows and 16 bytes, columns outermost, and
// `right` is two, each transposed. Lane 4r + c holds the bytes from 4c of row r.
//
// A GPU without the instruction gets the same result from smaller or wider ones.
#pragma once

#include "cuda/device/ptx/math.cuh"

namespace foveal::cuda::ptx {

inline constexpr int kCompilerVersion = 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__;
/// Whether E4M3 is multiplied as it is: into floats, and into float16.
inline constexpr bool kMultipliesFp8 = kSm >= 89;
inline constexpr bool kSumsFp8InHalves = kSm >= 89 && kCompilerVersion >= 1208;

// clang-format off
#define FOVEAL_MMA(form, bind)                                                                   \
  asm("mma.sync.aligned." form " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : bind(sums[0]), bind(sums[1]), bind(sums[2]), bind(sums[3])                               \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(top), "r"(bottom))
#define FOVEAL_MMA_IN_HALVES(form)                                               \
  asm("mma.sync.aligned." form " {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};" \
      : "+r"(sums[0]), "+r"(sums[1])                                             \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(top), "r"(bottom))
// clang-format on

// Turing's products take 16 bytes of each row.

FOVEAL_DEVICE void turing_mma(float* sums, u32 upper, u32 lower, u32 right) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6},"
      " {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper), "r"(lower), "r"(right));
}

FOVEAL_DEVICE void turing_mma(u32* sums, u32 upper, u32 lower, u32 right) {
  asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3}, {%4}, {%0, %1};"
      : "+r"(sums[0]), "+r"(sums[1])
      : "r"(upper), "r"(lower), "r"(right));
}

FOVEAL_DEVICE void turing_mma(int* sums, u32 upper, u32 lower, u32 right) {
  FOVEAL_UNROLL
  for (int i = 0; i < 4; i += 2) {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(sums[i]), "+r"(sums[i + 1])
        : "r"(i == 0 ? upper : lower), "r"(right));
  }
}

/// Without tensor cores. That is fast enough only where memory sets the pace.
FOVEAL_DEVICE void turing_bfloat16_mma(float* sums, u32 upper, u32 lower, u32 right) {
  const int lane = threadIdx.x % 32;
  FOVEAL_UNROLL
  for (int word = 0; word < 4; ++word) {
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const u32 row = __shfl_sync(kAllLanes, i < 2 ? upper : lower, word, 4);
      const u32 column = __shfl_sync(kAllLanes, right, (lane % 4 * 2 + i % 2) * 4 + word);
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        sums[i] = fmaf(unpack_pair<DType::bfloat16>(row, half),
                       unpack_pair<DType::bfloat16>(column, half), sums[i]);
      }
    }
  }
}

/// `sums` is a thread's fragment: four floats, two pairs of float16, or for INT8 four integers.
template <DType E, class Sum>
FOVEAL_DEVICE void mma(Sum* sums, const Vector<u32, 4>& left, u32 top, u32 bottom) {
  constexpr bool kInHalves = kIsSame<Sum, u32>, kFp8 = E == DType::float8_e4m3fn;
  if constexpr (kFp8 && !(kInHalves ? kSumsFp8InHalves : kMultipliesFp8)) {
    const auto low = [](u32 codes) { return unpack_float8<E>(u16(codes)); };
    const auto high = [](u32 codes) { return unpack_float8<E>(u16(codes >> 16)); };
    mma<DType::float16>(sums, {low(left[0]), low(left[1]), high(left[0]), high(left[1])}, low(top),
                        high(top));
    mma<DType::float16>(sums, {low(left[2]), low(left[3]), high(left[2]), high(left[3])},
                        low(bottom), high(bottom));
  } else if constexpr (kSm < 80 && E == DType::bfloat16) {
    turing_bfloat16_mma(sums, left[0], left[1], top);
    turing_bfloat16_mma(sums, left[2], left[3], bottom);
  } else if constexpr (kSm < 80) {
    turing_mma(sums, left[0], left[1], top);
    turing_mma(sums, left[2], left[3], bottom);
  } else if constexpr (kFp8 && kInHalves) {
    FOVEAL_MMA_IN_HALVES("m16n8k32.row.col.f16.e4m3.e4m3.f16");
  } else if constexpr (kFp8) {
    FOVEAL_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
  } else if constexpr (kInHalves) {
    static_assert(E == DType::float16);
    FOVEAL_MMA_IN_HALVES("m16n8k16.row.col.f16.f16.f16.f16");
  } else if constexpr (E == DType::int8) {
    FOVEAL_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  } else if constexpr (E == DType::float16) {
    FOVEAL_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else {
    FOVEAL_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  }
}

#undef FOVEAL_MMA
#undef FOVEAL_MMA_IN_HALVES

}  // namespace foveal::cuda::ptx
