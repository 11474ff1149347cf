// K in INT8 for the backward pass: the same codes as the forward pass's.
#pragma once

#include "cuda/device/tiled/backward/key_job.cuh"

namespace foveal::cuda {

/// A consumer thread's share of the tile of keys. It stays in registers: shared memory has neither
/// the room nor the bandwidth to spare.
template <BackwardConfig Config>
class KeyCodes {
 public:
  FOVEAL_DEVICE KeyCodes(const QuantizedKeys& keys, const KeyJob<Config>& job) {
    if constexpr (Config.call.int8_scores) {
      const u8* tile = keys.codes + i64(job.code_slot) * (kTileKeys * kDim);
      FOVEAL_UNROLL
      for (int i = 0; i < kWords; ++i) {
        const int byte = i / 2 * 16 + lane_index() % 4 * 4;
        words_[i] = load<u32>(tile + paneled<kTileKeys, kDim>(key_of_row(i % 2), byte));
      }
    }
  }

  /// Four for each 32 channels, as a product's left operand.
  FOVEAL_DEVICE const u32* words() const { return words_; }

 private:
  static constexpr int kDim = Config.call.tile_dim();
  static constexpr int kWords = 4 * ceil_div(Config.call.key_dim, 32);

  u32 words_[kWords];
};

}  // namespace foveal::cuda
