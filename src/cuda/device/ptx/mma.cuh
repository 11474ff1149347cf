// A warp's matrix product, which every GPU from sm_80 on has.
#pragma once

#include "cuda/device/base.cuh"

namespace foveal::cuda::ptx {

/// sums += left · right, for 16 by 16 times 16 by 8. `left` is four matrices of 8 by 8, columns
/// outermost; `right` is two, each transposed. Lane 4r + c holds the pair from column 2c of row r.
template <DType E>
FOVEAL_DEVICE void mma(float (&sums)[4], const Vector<u32, 4>& left, u32 right_top,
                       u32 right_bottom) {
#define FOVEAL_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_top), "r"(right_bottom))
  if constexpr (E == DType::float16) {
    FOVEAL_MMA("f16");
  } else {
    FOVEAL_MMA("bf16");
  }
#undef FOVEAL_MMA
}

}  // namespace foveal::cuda::ptx
