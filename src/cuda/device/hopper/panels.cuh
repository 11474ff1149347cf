// Tiles of a caller's 16-bit tensor in shared memory: [panel][token][64 channels], swizzled.
#pragma once

#include "cuda/device/ptx/copy.cuh"
#include "cuda/device/ptx/sync.cuh"
#include "cuda/device/ptx/thread.cuh"
#include "cuda/device/tiled/job.cuh"

namespace foveal::cuda {

inline constexpr int kPanelBytes = kTileKeys * kPanelRowBytes;

/// `index`, since no stage is that high. Otherwise the compiler keeps each descriptor of a fixed
/// operand in registers through the whole loop.
FOVEAL_DEVICE int unhoisted(int index, u32 stage) { return index + stage / 16; }

/// Fills the map's box from `row` of the tile on. Tokens and channels past the tensor's end arrive
/// as zeros.
template <int Tokens, int Bytes>
FOVEAL_DEVICE void copy_panels(u8 (&tile)[Bytes], const TensorMap& map, TokenPlace first,
                               u32 barrier, int row = 0) {
  FOVEAL_UNROLL
  for (int panel = 0; panel < Bytes / Tokens / kPanelRowBytes; ++panel) {
    ptx::copy_box(ptx::shared_address(tile + (panel * Tokens + row) * kPanelRowBytes), &map,
                  panel * kPanelRowBytes / 2, first.token, first.head, first.batch, barrier);
  }
}

/// Zeroes all other tokens, since a weight of 0 would not hide their NaN. One warp calls this.
template <int Tokens, int Bytes, class IsKept>
FOVEAL_DEVICE void keep_tokens(u8 (&tile)[Bytes], IsKept is_kept) {
  const int lane = lane_index();
#pragma unroll 1
  for (int token = lane; token < Tokens; token += 32) {
    if (is_kept(token)) continue;
#pragma unroll 4
    for (int chunk = 0; chunk < Bytes / Tokens / 16; ++chunk) {
      // Neighbouring lanes start on different banks.
      store(tile + (chunk / 8 * Tokens + token) * kPanelRowBytes + (chunk ^ lane) % 8 * 16,
            Vector<u32, 4>{});
    }
  }
}

}  // namespace foveal::cuda
