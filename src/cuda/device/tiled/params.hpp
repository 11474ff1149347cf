// What the host tells a tiled forward kernel at each launch.
#pragma once

#include "common/dropout.hpp"
#include "cuda/device/softcap.hpp"
#include "cuda/device/survey/params.hpp"
#include "cuda/device/tiled/config.hpp"

namespace foveal::cuda {

/// The driver's opaque description of a tensor to the copy engine.
struct alignas(128) TensorMap {
  u64 words[16];
};

/// A factor on Q·K, times log2(e), as sign * log2. The sign (1, -1 or 0) goes into Q and the rest
/// is positive, so the largest product is the largest score, and -inf stays -inf.
struct ScoreScale {
  float whole;
  float sign;
  float log2;

  static FOVEAL_INLINE constexpr ScoreScale of(float factor) {
    constexpr float kSmallest = 0x1p-149F;
    const float sign = factor < 0 ? -1.0F : factor > 0 ? 1.0F : 0.0F;
    return {factor, sign, larger(factor * sign * kLog2E, kSmallest)};  // Keeps a NaN.
  }

  /// Moves a power of two into `sign`, so that no product of bfloat16 overflows before its score.
  [[nodiscard]] FOVEAL_INLINE constexpr ScoreScale with_room() const {
    ScoreScale moved = *this;
    for (int halvings = 0; halvings < 60 && moved.log2 < 2; ++halvings) {
      moved.sign /= 2;
      moved.log2 *= 2;
    }
    return moved;
  }
};

struct ForwardParams {
  TensorMap key_map,
      value_map;  ///< For operands that are not quantised: a box is one panel of one tile.
  QuantizedKeys quantized_keys;
  QuantizedValues quantized_values;
  TensorView query, output;
  float* lse;   ///< May be null.
  u8* shelves;  ///< Of each worker, unless they are on the chip.
  int queries;  ///< These two are the tensors'.
  int keys;
  SequenceTable table;
  TileSchedule schedule;
  Divisor key_heads;   ///< Of one batch item.
  Divisor group_size;  ///< Query heads to a key head.
  ScoreScale scale;
  ScoreTerms terms;
  Softcap cap;
  Dropout dropout;

  /// How many keys, of all heads, the cache holds while their blocks go longest first. With 0, the
  /// query heads of one K/V head go together.
  int cached_keys;

  // The rest is for the scout.
  Tickets* tickets;
  BlockLine line;  ///< Of sequences that are alike.
  SeenKeys seen;
  MaskSummary summary;  ///< May have no data.

  float* peaks;  ///< As the log-sum-exp.
  StoredCache cache;
};

}  // namespace foveal::cuda
