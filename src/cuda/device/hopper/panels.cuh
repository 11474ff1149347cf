// Tiles of a caller's 16-bit K or V in shared memory: [panel][key][64 channels], swizzled.
#pragma once

#include "cuda/device/hopper/params.hpp"
#include "cuda/device/ptx/copy.cuh"
#include "cuda/device/ptx/sync.cuh"

namespace foveal::cuda {

inline constexpr int kPanelBytes = kTileKeys * kPanelRowBytes;

struct KeyTile {
  int head;  ///< Counted through the whole batch.
  int index;

  /// The tile's place in a quantised operand.
  FOVEAL_DEVICE i64 in_batch(const ForwardParams& params) const {
    return i64(head) * ceil_div(params.mask.keys, kTileKeys) + index;
  }
};

/// Keys past the end arrive as zeros, so stale data never meets a weight of 0.
template <int HeadDim>
FOVEAL_DEVICE void copy_panels(u8* stage, const TensorMap& map, const ForwardParams& params,
                               KeyTile tile, u32 barrier) {
  FOVEAL_UNROLL
  for (int panel = 0; panel < 2 * HeadDim / kPanelRowBytes; ++panel) {
    ptx::copy_box(ptx::shared_address(stage + panel * kPanelBytes), &map,
                  panel * kPanelRowBytes / 2, tile.index * kTileKeys, tile.head % params.key_heads,
                  tile.head / params.key_heads, barrier);
  }
}

}  // namespace foveal::cuda
