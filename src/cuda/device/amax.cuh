#pragma once

#include "cuda/device/fragment.cuh"

namespace foveal::cuda {

FOVEAL_DEVICE float warp_largest(float x) { return largest_of_lanes<32>(x); }

/// The largest of a block's magnitudes. It synchronises the block, which may call it once.
FOVEAL_DEVICE float block_largest(float x) {
  __shared__ float of_warps[32];
  const u32 lane = threadIdx.x % 32;
  x = warp_largest(x);
  if (lane == 0) of_warps[threadIdx.x / 32] = x;
  __syncthreads();
  return warp_largest(lane < blockDim.x / 32 ? of_warps[lane] : 0);
}

/// Magnitudes are ordered as their bits are. Most calls find the amax high enough, even in an old
/// copy of it, and skip the atomic. So does a NaN.
FOVEAL_DEVICE void raise_amax(float* amax, float magnitude) {
  if (magnitude > *amax) atomicMax(reinterpret_cast<int*>(amax), int(bits_of(magnitude)));
}

/// As block_largest(). `amax` may be null. The block does not wait for the atomic.
FOVEAL_DEVICE void raise_amax_by_block(float* amax, float magnitude) {
  magnitude = block_largest(magnitude);
  if (amax != nullptr && threadIdx.x == 0)
    atomicMax(reinterpret_cast<int*>(amax), int(bits_of(magnitude)));
}

}  // namespace foveal::cuda
