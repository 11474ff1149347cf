// What is compiled into a decode kernel, and the sizes on which host and device must agree.
#pragma once

#include "cuda/device/cache/config.hpp"
#include "cuda/device/operands.hpp"

namespace foveal::cuda {

inline constexpr int kDecodeWarps = 4;
inline constexpr int kDecodeThreads = 32 * kDecodeWarps;
/// The keys that a warp copies, or multiplies, at once. They lie in one page.
inline constexpr int kSliceKeys = KeyPlaces::kLeastPageKeys;
/// A tile has a slice for each warp.
inline constexpr int kDecodeTileKeys = kDecodeWarps * kSliceKeys;
/// The query rows of one product.
inline constexpr int kStripRows = 8;

/// Of the work of one K/V head. Two such counts add up within an int.
inline constexpr int kMaxLineUnits = (1 << 30) - 1;

/// Up to here, more stretches cost an H100 more in parts than they gain by hiding page look-ups.
inline constexpr int kShortStretchUnits = 8;

/// A slice of K or V in shared memory: swizzled rows of codes, then each key's coefficients.
struct SliceLayout {
  StoredFormat format;
  int dim;

  /// One load of matrices takes 32 bytes of each row, so shorter rows are padded with zeros.
  [[nodiscard]] FOVEAL_INLINE constexpr int used_bytes() const {
    return round_up(format.bytes_of(dim), 32);
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int padded_dim() const {
    return used_bytes() / 4 * format.word_channels();
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int row_bytes() const {
    return used_bytes() <= 64 ? used_bytes() : round_up(used_bytes(), kPanelRowBytes);
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int bytes() const {
    return kSliceKeys * (row_bytes() + 4 * format.groups);
  }
};

struct DecodeConfig {
  DType input, output;
  int key_dim, value_dim;  ///< Multiples of 8.
  CacheConfig cache;

  bool ragged = false;   ///< Whether the lengths are on the device.
  bool offsets = false;  ///< Whether the starts of queries or keys are, too.
  bool mask = false, bias = false, alibi = false, softcap = false, sinks = false;
  bool scaled = false;  ///< Whether q, k or v has a scale for each head.

  int strips = 1;     ///< Of each warp.
  int row_warps = 1;  ///< The warps that take the same keys, for other rows.
  int stages = 2;     ///< Tiles in shared memory.

  [[nodiscard]] FOVEAL_INLINE constexpr DType element() const { return wide_type(input); }
  [[nodiscard]] FOVEAL_INLINE constexpr bool hides_keys() const { return mask || bias; }
  [[nodiscard]] FOVEAL_INLINE constexpr bool with_terms() const {
    return hides_keys() || alibi || softcap;
  }

  [[nodiscard]] FOVEAL_INLINE constexpr SliceLayout keys() const { return {cache.keys, key_dim}; }
  [[nodiscard]] FOVEAL_INLINE constexpr SliceLayout values() const {
    return {cache.values, value_dim};
  }
  [[nodiscard]] FOVEAL_INLINE constexpr int warp_rows() const { return strips * kStripRows; }
  [[nodiscard]] FOVEAL_INLINE constexpr int block_rows() const { return row_warps * warp_rows(); }
  [[nodiscard]] FOVEAL_INLINE constexpr int tile_bytes() const {
    return kDecodeWarps * (keys().bytes() + values().bytes());
  }
  /// A row of a warp's results: its output, then its Mass.
  [[nodiscard]] FOVEAL_INLINE constexpr int result_floats() const {
    return values().padded_dim() + 4;
  }
  /// The warps' results take the place of the tiles.
  [[nodiscard]] FOVEAL_INLINE constexpr int shared_bytes() const {
    return larger(stages * tile_bytes(), 4 * kDecodeWarps * warp_rows() * result_floats());
  }
};

}  // namespace foveal::cuda
