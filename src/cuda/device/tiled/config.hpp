// What is compiled into a tiled forward kernel, and the sizes on which host and device must agree.
#pragma once

#include "cuda/device/cache/config.hpp"
#include "cuda/device/operands.hpp"

namespace foveal::cuda {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWarpgroupQueries = 64;
/// The largest code of V, where FP8 products are summed in float16. See Fp8Steps.
inline constexpr int kHalfSumsLargestCode = 10;
/// With 16-bit values, Hopper's output is set aside after this many tiles. See WideValues::bank().
inline constexpr int kBankTiles = 64;

enum class Family {
  hopper,  ///< Warpgroups multiply, and the copy engine loads.
  mma,     ///< Each warp multiplies, and all threads load.
};

/// How an added tensor is read.
enum class TermLayout {
  absent,
  staged,     ///< Through shared memory, 16 bytes at a time. For at most one 16-bit tensor.
  paired,     ///< Two neighbouring keys with one aligned load.
  scattered,  ///< One at a time, with any strides and blocks.
};

struct TermConfig {
  TermLayout layout = TermLayout::absent;
  DType dtype = DType::float32;

  [[nodiscard]] FOVEAL_INLINE constexpr bool present() const {
    return layout != TermLayout::absent;
  }
};

struct ForwardConfig {
  DType input, output;
  int key_dim, value_dim;  ///< The caller's: multiples of 8.

  bool sliding = false;    ///< Whether the band has a left edge.
  bool ragged = false;     ///< Whether the lengths are on the device.
  bool with_seen = false;  ///< Whether a mask or a bias may hide any key.
  bool mask_rows = false;  ///< Whether a boolean mask differs between the queries of a key.
  TermConfig mask, bias;   ///< The mask only if it is additive.
  bool early_bias = false;
  bool alibi = false;
  bool softcap = false;
  bool sinks = false;
  bool dropout = false;
  bool peaks = false;
  bool whole_heads = false;  ///< If ragged: whether a ticket is for a head, and not a block.

  CacheConfig
      cache;  ///< If present, it comes with `ragged`. The mma family always needs its formats.

  /// Whether each comes quantised.
  bool staged_query = false, staged_keys = false, staged_values = false;

  bool int8_scores = false;  ///< Otherwise Q·K is taken in 16 bits,
  bool fp8_scores = false;   ///< or in the FP8 of the inputs.
  bool fp8_values = false;   ///< Otherwise P·V is taken in 16 bits.
  /// With FP8 values: slower weights, which take score terms and whose sums make a log-sum-exp.
  bool unbiased_sums = false;

  /// Warpgroups that compute. With three, two keep the tensor cores busy while one does softmax.
  /// Two have more registers.
  int consumers = 3;
  int stages = 1;             ///< Tiles of K, and of V, in shared memory.
  bool shelf_on_chip = true;  ///< Otherwise the Shelf is in the workspace.

  // Only the mma family changes these. Its consumers are units of 64 queries.
  Family family = Family::hopper;
  int step_keys = kTileKeys;  ///< Of a tile, that are multiplied at once.
  int strips = 1;             ///< The consumers of which each warp has 16 rows.
  bool one_buffer = false;    ///< Whether K and V take turns in the same shared memory.
  /// Whether they are scaled by powers of two into float16, on their way to shared memory.
  bool half_scores = false, half_values = false;
  bool half_sums = false;  ///< Whether a step's P·V is summed in float16.

  [[nodiscard]] FOVEAL_INLINE constexpr bool on_hopper() const { return family == Family::hopper; }
  /// Whether the device, not the host, decides which tiles there are.
  [[nodiscard]] FOVEAL_INLINE constexpr bool scouted() const {
    return ragged || with_seen || !on_hopper();
  }
  /// Whether a score is more than a scaled product.
  [[nodiscard]] FOVEAL_INLINE constexpr bool with_terms() const {
    return mask.present() || bias.present() || alibi || softcap;
  }
  /// Whether a tile is cut short where the band ends inside it. Each width is a copy of the step,
  /// and only the plainer 16-bit variants are worth the time to compile those.
  [[nodiscard]] FOVEAL_INLINE constexpr bool narrows_tiles() const {
    return score_bytes() == 2 && tile_dim() <= 128 && !with_terms() && !sliding && !mask_rows &&
           !dropout && !peaks && !cache.present;
  }
  /// Whether integer products reach the softmax as floats that are kIntegerRounder too large.
  [[nodiscard]] FOVEAL_INLINE constexpr bool lifted_scores() const {
    return !on_hopper() && int8_scores && !with_terms() && !fp8_values;
  }
  /// What Hopper's tensor cores add to each integer product, so that none is negative.
  [[nodiscard]] FOVEAL_INLINE constexpr int product_lift() const {
    const bool direct = on_hopper() && int8_scores && fp8_values && !unbiased_sums;
    return direct && key_dim <= 128 ? 32 * 255 * 255 : 0;
  }
  [[nodiscard]] FOVEAL_INLINE constexpr bool scaled_inputs() const { return bytes_of(input) == 1; }
  /// Whether FP8 inputs are copied to float16 beforehand, for a product in 16 bits.
  [[nodiscard]] FOVEAL_INLINE constexpr bool widens() const {
    return on_hopper() && scaled_inputs() && !cache.present;
  }
  [[nodiscard]] FOVEAL_INLINE constexpr bool loads_cache() const {
    return cache.present && (!int8_scores || !fp8_values);
  }
  /// Whether a cache's codes are turned into 16 bits on their way to shared memory.
  [[nodiscard]] FOVEAL_INLINE constexpr bool dequantizes_keys() const {
    return !int8_scores && !cache.keys.is_wide();
  }
  [[nodiscard]] FOVEAL_INLINE constexpr bool dequantizes_values() const {
    return !fp8_values && !cache.values.is_wide();
  }
  [[nodiscard]] FOVEAL_INLINE constexpr bool dequantizes() const {
    return dequantizes_keys() || dequantizes_values();
  }
  /// Whether the consumers can spare registers for that.
  [[nodiscard]] FOVEAL_INLINE constexpr bool roomy_producer() const {
    return dequantizes() && tile_dim() <= 128 && !with_terms();
  }
  /// Whether Q or K may have a scale for each head.
  [[nodiscard]] FOVEAL_INLINE constexpr bool scaled_scores() const {
    return scaled_inputs() || !cache.keys.is_wide();
  }
  [[nodiscard]] FOVEAL_INLINE constexpr bool scaled_values() const {
    return scaled_inputs() || !cache.values.is_wide();
  }
  [[nodiscard]] FOVEAL_INLINE constexpr DType element() const { return wide_type(input); }
  [[nodiscard]] FOVEAL_INLINE constexpr DType weight_type() const {
    return half_values ? DType::float16 : element();
  }
  /// Whether the mma family leaves P·V in the accumulators from step to step. See Bank.
  [[nodiscard]] FOVEAL_INLINE constexpr bool banks() const { return !half_values && !fp8_values; }
  /// Whether a product of Q and K could overflow where its score would not.
  [[nodiscard]] FOVEAL_INLINE constexpr bool needs_room() const {
    return input == DType::bfloat16 && !int8_scores && !half_scores;
  }

  [[nodiscard]] FOVEAL_INLINE constexpr int consumer_threads() const {
    return consumers * kWarpgroupThreads;
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int threads() const {
    return on_hopper() ? consumer_threads() + kWarpgroupThreads : consumer_threads() / strips;
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int block_queries() const {
    return consumers * kWarpgroupQueries;
  }

  [[nodiscard]] FOVEAL_INLINE constexpr int tile_dim() const {
    return tile_dim_of(key_dim, value_dim);
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int output_dim() const {
    return padded_value_dim(value_dim);
  }
  /// Of a channel of Q or K, as it is multiplied.
  [[nodiscard]] FOVEAL_INLINE constexpr int score_bytes() const {
    return int8_scores || fp8_scores ? 1 : 2;
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int key_row_bytes() const {
    return int8_scores ? tile_dim() : round_up(score_bytes() * key_dim, kPanelRowBytes);
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int value_stage_bytes() const {
    if (!fp8_values) return step_keys * round_up(2 * value_dim, kPanelRowBytes);
    // A warp loads 16 channels at a time, and so reads past the tallies.
    return on_hopper() ? value_tile_bytes(value_dim) : step_keys * (output_dim() + 16);
  }
  /// Of one block: its output in FP32, or in 16 bits.
  [[nodiscard]] FOVEAL_INLINE constexpr int shelf_bytes() const {
    return block_queries() * output_dim() * (fp8_values ? 4 : 2);
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int staged_bytes() const {
    const bool staged = mask.layout == TermLayout::staged || bias.layout == TermLayout::staged;
    return staged ? 2 * block_queries() * kTileKeys : 0;
  }
  /// Of the mma family, for K and V.
  [[nodiscard]] FOVEAL_INLINE constexpr int buffer_bytes() const {
    const int keys = step_keys * key_row_bytes(), values = value_stage_bytes();
    return one_buffer ? larger(keys, values) : keys + values;
  }
  /// The kernel checks this against the structure that it lays out.
  [[nodiscard]] FOVEAL_INLINE constexpr int shared_bytes() const {
    if (!on_hopper()) {
      constexpr int kJob = 256;
      const int floats = (int8_scores || half_scores ? 2 * block_queries() : 0) +
                         (half_scores ? step_keys : 0) + (half_values ? tile_dim() / 8 : 0) +
                         (banks() ? block_queries() : 0);
      return block_queries() * key_row_bytes() + buffer_bytes() + kJob + 4 * floats;
    }
    constexpr int kBarriersAndScales = 3072;
    const int masses = fp8_values ? round_up(24 * block_queries(), 1024) : 0;
    return block_queries() * key_row_bytes() +
           stages * (kTileKeys * key_row_bytes() + value_stage_bytes()) +
           (shelf_on_chip ? shelf_bytes() : 0) + staged_bytes() + masses + kBarriersAndScales;
  }
};

}  // namespace foveal::cuda
