#pragma once

#include "common/merge_rows.hpp"
#include "cuda/device/base.cuh"

namespace foveal::cuda {

struct Math {
  static FOVEAL_DEVICE float exp(float x) { return expf(x); }
  static FOVEAL_DEVICE float log(float x) { return logf(x); }
};

/// A warp to a row.
FOVEAL_DEVICE void merge(const MergeParams& params) {
  const i64 warps = i64(gridDim.x) * (blockDim.x / 32);
  for (i64 row = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / 32; row < params.rows;
       row += warps) {
    merge_row<Math>(params, row, threadIdx.x % 32, 32);
  }
}

}  // namespace foveal::cuda
