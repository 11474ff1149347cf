// What is compiled into the Hopper backward kernels, and what the host tells them at each launch.
#pragma once

#include "cuda/device/hopper/params.hpp"

namespace foveal::cuda {

inline constexpr int kBackwardConsumers = 2;
inline constexpr int kBackwardConsumerThreads = kBackwardConsumers * kWarpgroupThreads;
inline constexpr int kBackwardThreads = kBackwardConsumerThreads + kWarpgroupThreads;
/// Of a tile of Q. Its gradient is two squares of 64, one for each consumer.
inline constexpr int kQueryTileElements = 2 * 64 * 64;
/// Tiles of dS in shared memory. Three let one consumer run up to a tile ahead of the other.
inline constexpr int kScoreBuffers = 3;

struct BackwardConfig {
  ForwardConfig call;  ///< Only its types, dims and features.
  DType gradient;
  bool packed;
  bool bias_gradient, mask_gradient;
  bool deterministic;

  [[nodiscard]] FOVEAL_INLINE constexpr int tile_queries() const {
    return kQueryTileElements / call.tile_dim();
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int stages() const { return call.tile_dim() == 64 ? 2 : 3; }
  /// The kernel checks this against the structure that it lays out.
  [[nodiscard]] FOVEAL_INLINE constexpr int shared_bytes() const {
    constexpr int kBarriersAndRowTerms = 3072;
    return 4 * kTileKeys * call.tile_dim() + stages() * 4 * kQueryTileElements +
           kScoreBuffers * 2 * kTileKeys * tile_queries() + kBarriersAndRowTerms;
  }
};

/// A *slot* is a tile of queries of one head, numbered as the SequenceTable's blocks are.
struct SlotArrays {
  float* row_terms;   ///< [slot][the log-sum-exp in units of log2, then the row term][query]
  float* query_sums;  ///< dQ without its scale: [slot][consumer][8][thread][4], as fragments.
  u32* turns;  ///< If deterministic: [slot][warp], the tiles of keys added so far; then a ticket.
  i64 count;
};

/// For the launches before and after the main one, a block to each slot.
struct SlotParams {
  SequenceTable table;
  SlotArrays slots;
  TensorView output, output_gradient, query_gradient;
  const float* lse;
  ElementView lse_gradient;
  float* plain_row_terms;  ///< [batch, heads, queries], for the sinks. May be null.
  u32* coarse;             ///< Set if a row with a gradient has a huge log-sum-exp. May be null.
  int queries;
  float scale;
};

struct BackwardParams {
  TensorMap query_map, key_map, value_map, output_gradient_map;
  SequenceTable table;
  SeenKeys seen;
  MaskSummary summary;  ///< May have no data.
  SlotArrays slots;
  TensorView key_gradient, value_gradient;
  ElementView bias_gradient, mask_gradient;
  ScoreTerms terms;
  Dropout dropout;
  Softcap cap;
  Divisor heads;
  Divisor group_size;
  int keys;          ///< The tensor's.
  int cached_heads;  ///< K/V heads whose tiles run side by side.
  float scale_log2;  ///< With its sign.
};

/// For the launch that zeroes a tensor.
struct ClearParams {
  TensorView tensor;
  int tokens;
  int row_chunks;  ///< Of 16 bytes, or of 4 with `words`.
  bool words;
  i64 chunks;
};

inline constexpr int kClearThreads = 256;

}  // namespace foveal::cuda
