// Tiles of a caller's 16-bit K or V in shared memory: [panel][key][64 channels], swizzled.
#pragma once

#include "cuda/device/hopper/job.cuh"
#include "cuda/device/ptx/copy.cuh"
#include "cuda/device/ptx/sync.cuh"

namespace foveal::cuda {

inline constexpr int kPanelBytes = kTileKeys * kPanelRowBytes;

/// Keys and channels past the tensor's end arrive as zeros.
template <int Bytes, class Job>
FOVEAL_DEVICE void copy_panels(u8 (&stage)[Bytes], const TensorMap& map,
                               const ForwardParams& params, const Job& job, int tile, u32 barrier) {
  const int head = job.key_head(), first_key = job.first_key() + tile * kTileKeys;
  FOVEAL_UNROLL
  for (int panel = 0; panel < Bytes / kPanelBytes; ++panel) {
    ptx::copy_box(ptx::shared_address(stage + panel * kPanelBytes), &map,
                  panel * kPanelRowBytes / 2, first_key, head % params.key_heads,
                  head / params.key_heads, barrier);
  }
}

/// Zeroes all other keys, since a weight of 0 would not hide their NaN. One warp calls this.
template <int Bytes>
FOVEAL_DEVICE void keep_keys(u8 (&stage)[Bytes], const KeyBits& kept) {
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int key = lane; key < kTileKeys; key += 32) {
    if (kept.has(key)) continue;
    FOVEAL_UNROLL
    for (int chunk = 0; chunk < Bytes / kTileKeys / 16; ++chunk) {
      // Neighbouring lanes start on different banks.
      store(stage + chunk / 8 * kPanelBytes + key * kPanelRowBytes + (chunk ^ lane) % 8 * 16,
            Vector<u32, 4>{});
    }
  }
}

}  // namespace foveal::cuda
