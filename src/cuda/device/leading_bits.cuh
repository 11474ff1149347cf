#pragma once

#include "cuda/device/ptx/math.cuh"

namespace foveal::cuda {

/// Takes a pair of bfloat16 out of two adjacent sums, without error. The tensor cores truncate each
/// addition relative to the accumulator, so they lose less when they add to what is left.
FOVEAL_DEVICE u32 take_leading_bits(float* sums) {
  const u32 pair = ptx::pack_pair<DType::bfloat16>(sums[0], sums[1]);
  sums[0] -= ptx::unpack_pair<DType::bfloat16>(pair, 0);
  sums[1] -= ptx::unpack_pair<DType::bfloat16>(pair, 1);
  return pair;
}

}  // namespace foveal::cuda
