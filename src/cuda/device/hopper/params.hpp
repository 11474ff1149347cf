// What the host tells the Hopper forward kernel, and the sizes on which the two must agree.
#pragma once

#include "common/mask.hpp"
#include "common/tile_schedule.hpp"
#include "cuda/device/operands.hpp"

namespace foveal::cuda {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWarpgroupQueries = 64;
/// Warpgroups that compute. With three, two keep the tensor cores busy while one does softmax.
inline constexpr int kConsumers = 3;
inline constexpr int kBlockQueries = kConsumers * kWarpgroupQueries;
inline constexpr int kForwardThreads = (kConsumers + 1) * kWarpgroupThreads;

/// The copy engine swizzles rows of at most 128 bytes, so wider tiles lie in panels of that width.
inline constexpr int kPanelRowBytes = 128;

struct ForwardConfig {
  DType element;
  int key_dim, value_dim;  ///< The caller's: multiples of 8.
  int tile_dim;      ///< 64 or 128. Both are padded to it with zeros, but only on the chip or in 8
                     ///< bits.
  bool sliding;      ///< Whether the mask has a left edge.
  bool int8_scores;  ///< Otherwise Q·K is taken in the input type.
  bool fp8_values;   ///< Otherwise P·V is.
  bool unbiased_sums;  ///< With FP8 values: slower weights, whose sums make a log-sum-exp.
  bool take_turns;     ///< Whether the consumers are kept out of step by barriers.
  int stages;          ///< Tiles of K, and of V, in shared memory.

  [[nodiscard]] FOVEAL_INLINE constexpr int output_dim() const {
    return padded_value_dim(value_dim);
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int key_row_bytes() const {
    return tile_dim * (int8_scores ? 1 : 2);
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int value_stage_bytes() const {
    return fp8_values ? value_tile_bytes(value_dim) : 2 * kTileKeys * tile_dim;
  }
  /// The kernel checks this against the structure that it lays out.
  [[nodiscard]] FOVEAL_INLINE constexpr int shared_bytes() const {
    constexpr int kBarriersAndScales = 2048;
    const int total_row_bytes = fp8_values ? 4 * output_dim() + 32 : 2 * output_dim();
    return kBlockQueries * (key_row_bytes() + total_row_bytes) +
           stages * (kTileKeys * key_row_bytes() + value_stage_bytes()) + kBarriersAndScales;
  }
};

/// The driver's opaque description of a tensor to the copy engine.
struct alignas(128) TensorMap {
  u64 words[16];
};

struct ForwardParams {
  TensorMap key_map, value_map;  ///< For 16-bit operands: a box is one panel of one tile.
  QuantizedKeys quantized_keys;
  QuantizedValues quantized_values;
  TensorView query, output;
  float* lse;  ///< May be null.
  Mask mask;
  TileSchedule schedule;
  Divisor key_heads;   ///< Of one batch item.
  Divisor group_size;  ///< Query heads to a key head.
  float scale;
  /// scale * log2(e) = scale_sign * scale_log2. The sign (1, -1 or 0) goes into Q and the factor
  /// is positive, so the largest product is the largest score, and -inf stays -inf.
  float scale_sign;
  float scale_log2;

  /// Both heads are counted through the whole batch.
  [[nodiscard]] FOVEAL_INLINE int key_head_of(int query_head) const {
    return query_head / group_size;
  }
};

}  // namespace foveal::cuda
