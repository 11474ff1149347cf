// FP8 K or V to float16, for a product that is taken in 16 bits.
#pragma once

#include "cuda/device/prepare/params.hpp"
#include "cuda/device/ptx/sync.cuh"
#include "cuda/device/quantize.cuh"

namespace foveal::cuda {

template <DType Input>
FOVEAL_DEVICE void widen(const WidenParams& params) {
  ptx::take_place_in_queue();
  const int runs = params.dim / 8;
  for (i64 run = i64(blockIdx.x) * kWidenThreads + threadIdx.x; run < params.tokens * runs;
       run += i64(gridDim.x) * kWidenThreads) {
    const i64 token = run / runs;
    const u8* from = params.from.head_start(int(token / params.keys)) +
                     token % params.keys * params.from.token_stride_bytes + run % runs * 8;
    store(params.to + 16 * run, load_channels<Input, 8>(from));
  }
}

}  // namespace foveal::cuda
