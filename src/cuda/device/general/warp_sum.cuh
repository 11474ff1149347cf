#pragma once

#include "cuda/device/base.cuh"

namespace foveal::cuda {

FOVEAL_DEVICE float warp_sum(float x) {
  FOVEAL_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) x += __shfl_xor_sync(kAllLanes, x, distance);
  return x;
}

}  // namespace foveal::cuda
