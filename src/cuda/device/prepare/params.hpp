// What the host tells the kernels that turn K and V into operands for the tensor cores.
#pragma once

#include "common/sequence_table.hpp"
#include "cuda/device/cache/config.hpp"
#include "cuda/device/operands.hpp"

namespace foveal::cuda {

/// What becomes of V.
enum class ValueWork {
  none,
  reach,  ///< Each head gets its HeadReach.
  quantize,
};

struct PrepareConfig {
  DType input;
  int key_dim, value_dim;  ///< The caller's: multiples of 8.
  bool with_keys;          ///< Whether K is quantised.
  ValueWork values;
  bool ragged;
  bool with_seen;       ///< Whether to leave out the keys that SeenKeys lacks.
  bool staged = false;  ///< Whether the result is the caller's, and so must be written in full.
  CacheConfig cache;
  int largest_value_code = int(kE4m3Max);

  [[nodiscard]] FOVEAL_INLINE constexpr int tile_dim() const {
    return tile_dim_of(key_dim, value_dim);
  }
  [[nodiscard]] FOVEAL_INLINE constexpr u32 operands() const {
    return with_keys && values != ValueWork::none ? 2 : 1;
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int threads() const { return larger(128, tile_dim()); }
};

/// One channel over the seen keys of one span.
struct alignas(16) ChannelSummary {
  float share_of_mean;
  float low;
  float high;
  int keys;
};

/// Of one head of V, counted up by the second kernel.
struct HeadCounts {
  u32 finished_spans;
  u32 uncentred_keys;
};

/// A block takes one span of one head of K or of V. Each span has its own summaries, added up in a
/// fixed order: floating-point atomics would make results differ from run to run.
struct PrepareParams {
  TensorView key, value;
  SequenceTable table;
  SeenKeys seen;
  int all_spans;              ///< Of all heads: as many as there can be.
  ChannelSummary* summaries;  ///< [K, then V][head][span][dim]
  float* code_sums;           ///< Of V's codes: [head][span][dim]
  HeadCounts* counts;         ///< [head]
  HeadReach* reaches;         ///< [head]
  QuantizedKeys quantized_keys;
  QuantizedValues quantized_values;
  StoredCache cache;
};

/// For the kernel that quantises Q beforehand.
struct QueryStagingParams {
  TensorView query;
  u8* result;
  i64 head_bytes;
  int queries;
  Divisor head_blocks;
};

inline constexpr int kQueryStagingThreads = 256;
/// Of a block.
FOVEAL_INLINE constexpr int staged_rows(int dim) {
  return 4 * kQueryStagingThreads / (tile_dim_of(dim, dim) / 8);
}

/// For the kernel that copies FP8 tokens to dense float16.
struct WidenParams {
  TensorView from;
  u8* to;
  int keys, dim;
  i64 tokens;  ///< Of all heads.
};

inline constexpr int kWidenThreads = 256;

}  // namespace foveal::cuda
