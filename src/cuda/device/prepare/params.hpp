// What the host tells the two kernels that turn K and V into 8-bit operands.
#pragma once

#include "cuda/device/operands.hpp"

namespace foveal::cuda {

struct PrepareConfig {
  DType element;
  int key_dim, value_dim;  ///< The caller's: multiples of 8.
  int tile_dim;            ///< Both are padded to it with zeros.
  bool with_values;        ///< Otherwise only K is quantised.
};

inline constexpr int kPrepareThreads = 128;

/// One channel over one span of keys.
struct alignas(16) ChannelSummary {
  float share_of_mean;
  float low;
  float high;
  float code_sum;  ///< Of V's codes; written by the second kernel.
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
  int heads;  ///< Of the whole batch.
  int keys;
  int span_tiles;
  int spans;
  ChannelSummary* summaries;  ///< [K, then V][head][span][dim]
  HeadCounts* counts;         ///< [head]
  QuantizedKeys quantized_keys;
  QuantizedValues quantized_values;
};

}  // namespace foveal::cuda
