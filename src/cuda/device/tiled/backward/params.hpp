// What is compiled into the tiled backward kernels, and what the host tells them at each launch.
#pragma once

#include "cuda/device/tiled/params.hpp"

namespace foveal::cuda {

inline constexpr int kBackwardConsumers = 2;
inline constexpr int kBackwardConsumerThreads = kBackwardConsumers * kWarpgroupThreads;
/// Of a tile of Q. Its gradient is 32 numbers for each consumer thread.
inline constexpr int kQueryTileElements = 32 * kBackwardConsumerThreads;
/// Hopper's tiles of dS in shared memory. Three let one consumer run up to a tile ahead of the
/// other.
inline constexpr int kScoreBuffers = 3;

/// What the loop knows of each query. The last two are for INT8 scores, and the last for a cap.
enum RowTerm : int { kLseLog2, kGradientMean, kStepLog2, kShiftLog2 };

struct BackwardConfig {
  ForwardConfig call;     ///< Only its types, dims and features, and the format of its scores.
  DType output_gradient;  ///< FP8 if the scores are, and then dO·V is taken in FP8 too.
  DType gradient;
  bool packed;
  bool bias_gradient, mask_gradient, score_amax;
  bool deterministic;
  bool short_sums;  ///< Whether dQ is summed in float16.
  /// Whether the weights and dS are rounded to FP8, so that dQ, dK and dV are FP8 products too.
  /// Those need Q, K and dO transposed, in place of their copies in 16 bits.
  bool fp8_sums = false;

  /// Where dK and dV do not both fit in registers, each has its own launch.
  bool sums_keys = true;  ///< And everything else that takes dS.
  bool sums_values = true;
  int stages = 1;       ///< Tiles of Q, and of dO, in shared memory.
  int code_stages = 1;  ///< Tiles of Q in 8 bits, and of dO if it is FP8.
  // These two are for the mma family, where shared memory is short.
  bool values_on_chip = true;  ///< Otherwise each tile reads V from global memory.
  bool one_buffer = false;     ///< Whether dS takes the place of dO.

  [[nodiscard]] FOVEAL_INLINE constexpr int threads() const {
    return kBackwardConsumerThreads + (call.on_hopper() ? kWarpgroupThreads : 0);
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int tile_queries() const {
    return kQueryTileElements / call.tile_dim();
  }
  /// With dropout, one more row term follows the others: the gradient of the log-sum-exp.
  [[nodiscard]] FOVEAL_INLINE constexpr RowTerm lse_gradient_term() const {
    return RowTerm(!call.int8_scores ? kStepLog2 : call.softcap ? kShiftLog2 + 1 : kShiftLog2);
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int row_terms() const {
    return lse_gradient_term() + call.dropout;
  }
  /// Of the 16-bit products. It holds FP8 exactly, and dS without a scale.
  [[nodiscard]] FOVEAL_INLINE constexpr DType element() const {
    return call.fp8_scores ? DType::bfloat16 : call.input;
  }
  [[nodiscard]] FOVEAL_INLINE constexpr DType weight_type() const {
    return fp8_sums ? call.input : element();
  }
  [[nodiscard]] FOVEAL_INLINE constexpr DType score_gradient_type() const {
    return fp8_sums ? output_gradient : element();
  }
  [[nodiscard]] FOVEAL_INLINE constexpr bool with_codes() const { return call.score_bytes() == 1; }
  /// Whether dO is of another type than that, so that the loop reads a copy.
  [[nodiscard]] FOVEAL_INLINE constexpr bool copies_gradient() const {
    return output_gradient != element();
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int sum_bytes() const {
    return kQueryTileElements * (short_sums ? 2 : 4);
  }
  /// Of a number that is multiplied into dQ, dK or dV.
  [[nodiscard]] FOVEAL_INLINE constexpr int operand_bytes() const { return fp8_sums ? 1 : 2; }
  /// Of a copy of a tile of Q or dO, for those products.
  [[nodiscard]] FOVEAL_INLINE constexpr int copy_bytes() const {
    return operand_bytes() * kQueryTileElements;
  }
  /// Whether the loop reads Q and K as such numbers.
  [[nodiscard]] FOVEAL_INLINE constexpr bool wide_operands() const {
    return sums_keys || !call.int8_scores;
  }

  /// Of a token's numbers in shared memory.
  [[nodiscard]] FOVEAL_INLINE constexpr int row_bytes(int dim) const {
    return call.on_hopper() ? operand_bytes() * call.tile_dim() : round_up(2 * dim, kPanelRowBytes);
  }

  // Of one tile in shared memory. One that is not used keeps the least room that is aligned.
  [[nodiscard]] FOVEAL_INLINE constexpr int unused_bytes() const {
    return call.on_hopper() ? 1024 : 128;
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int key_bytes() const {
    return wide_operands() ? kTileKeys * row_bytes(call.key_dim) : unused_bytes();
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int value_bytes() const {
    if (fp8_sums) return 2 * kTileKeys * call.tile_dim();  // See Fp8Products.
    return sums_keys && values_on_chip ? kTileKeys * row_bytes(call.value_dim) : unused_bytes();
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int query_bytes() const {
    return wide_operands() ? tile_queries() * row_bytes(call.key_dim) : unused_bytes();
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int gradient_bytes() const {
    return tile_queries() * row_bytes(call.value_dim);
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int code_bytes() const {
    return with_codes() ? (call.fp8_scores ? 2 : 1) * kQueryTileElements : unused_bytes();
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int score_bytes() const {
    return sums_keys ? operand_bytes() * kTileKeys * tile_queries() : unused_bytes();
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int bank_bytes() const {
    const int channels = padded_value_dim(call.key_dim) + padded_value_dim(call.value_dim);
    return fp8_sums ? 2 * kTileKeys * channels : 0;
  }

  /// The kernel checks this against the structure that it lays out.
  [[nodiscard]] FOVEAL_INLINE constexpr int shared_bytes() const {
    constexpr int kBarriersAndJob = 512;
    const int tiles = key_bytes() + value_bytes() + stages * (query_bytes() + gradient_bytes());
    const int rest = stages * row_terms() * 4 * tile_queries() + kBarriersAndJob;
    if (call.on_hopper()) {
      return tiles + code_stages * code_bytes() + kScoreBuffers * score_bytes() + bank_bytes() +
             round_up(rest, 1024);
    }
    return tiles + stages * (call.int8_scores ? code_bytes() : unused_bytes()) +
           (one_buffer ? unused_bytes() : score_bytes()) + rest;
  }
};

/// A *slot* is a tile of queries of one head, numbered as the SequenceTable's blocks are.
struct SlotArrays {
  float* row_terms;      ///< [slot][RowTerm][query]
  u8* query_codes;       ///< For 8-bit scores: [slot][Q, and dO if FP8][query][dim], paneled().
  u8* copied_gradients;  ///< If dO is copied: [slot][query][dim], or transposed for FP8 sums.
  u8* query_sums;        ///< These two are a SumSlot's.
  float* sum_factors;
  u32* turns;  ///< If deterministic: [slot][warp], the tiles of keys added so far; then a ticket.
  i64 count;
  u8* copied_queries;  ///< As copied_gradients, if Q is FP8.
};

/// Of FP8 inputs, each of which has one scale at most.
struct InputScales {
  ElementView query, key, value;
  const float *weights, *score_gradients;  ///< For FP8 sums: what multiplies them before rounding.

  /// One of those two, which must have a reciprocal.
  [[nodiscard]] static FOVEAL_INLINE float rounding(const float* scale) {
    constexpr float kLeast = 0x1p-126F, kMost = 0x1p126F;
    if (*scale > -kLeast && *scale < kLeast) return kLeast;
    return *scale > kMost ? kMost : *scale < -kMost ? -kMost : *scale;
  }

  [[nodiscard]] FOVEAL_INLINE float of_products() const {
    return query.of_head(0, 0, 1) * key.of_head(0, 0, 1);
  }
  [[nodiscard]] FOVEAL_INLINE float of_values() const { return value.of_head(0, 0, 1); }
};

/// For the launches before and after the main one, a block to each slot.
struct SlotParams {
  SequenceTable table;
  SlotArrays slots;
  TensorView query, output, output_gradient, query_gradient;
  const float* key_means;  ///< As in QuantizedKeys.
  const HeadReach* reaches;
  float dropout_gain;
  Divisor group_size;
  const float* lse;
  ElementView lse_gradient;
  float* plain_row_terms;  ///< [batch, heads, queries], for the sinks. May be null.
  u32* coarse;             ///< Set if a row with a gradient has a huge log-sum-exp. May be null.
  int queries;
  ScoreScale scale;
  InputScales input_scales;
};

struct BackwardParams {
  TensorMap query_map, key_map, value_map, output_gradient_map;
  QuantizedKeys quantized_keys;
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
  bool triangular;   ///< Whether later keys have fewer queries.
  float scale_log2;  ///< With its sign.
  float* score_amax;
  TensorView key, value;  ///< For what is read without a tensor map.
  InputScales input_scales;
  const u32* coarse;  ///< As in SlotParams. If it is set, the general kernel finds the amax.
  TensorView query, output_gradient;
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
