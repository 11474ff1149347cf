// How tensors reach the kernels, and the layout of the 8-bit ones. Read by host and device.
#pragma once

#include "common/divisor.hpp"
#include "common/key_bits.hpp"
#include "foveal/dtype.hpp"

namespace foveal::cuda {

/// A caller's [batch, heads, tokens, dim] tensor. Its rows are contiguous, and aligned for
/// loads of eight channels.
struct TensorView {
  u8* data;
  Divisor heads;
  i64 batch_stride_bytes;
  i64 head_stride_bytes;
  i64 token_stride_bytes;

  /// `head` is counted through the whole batch.
  [[nodiscard]] FOVEAL_INLINE u8* head_start(int head) const {
    return data + head / heads * batch_stride_bytes + head % heads * head_stride_bytes;
  }
};

/// The 16-bit type that holds an input exactly.
FOVEAL_INLINE constexpr DType wide_type(DType input) {
  return input == DType::bfloat16 ? input : DType::float16;
}

/// The channels of an 8-bit operand and of its statistics. Narrower heads are padded with zeros.
FOVEAL_INLINE constexpr int tile_dim_of(int key_dim, int value_dim) {
  const int dim = larger(key_dim, value_dim);
  return dim <= 64 ? 64 : dim <= 128 ? 128 : 256;
}

/// The copy engine swizzles rows of at most 128 bytes, so wider tiles lie in panels of that width.
inline constexpr int kPanelRowBytes = 128;

inline constexpr int kTileKeys = KeyBits::kKeys;

/// The keys j of a tile with equal j % 8 / 2 share a scale: they are the ones that meet in one
/// thread of a tensor-core product, which therefore needs a single scale per tile.
inline constexpr int kKeyScalesPerTile = 4;

/// Where the tensor cores expect a byte of a tile whose rows have 64 or 128 bytes. The 16-byte
/// chunks of each row are permuted, so that a column of chunks spans all banks. The pattern
/// repeats every 8 rows.
template <int RowBytes>
FOVEAL_INLINE constexpr int swizzled(int row, int byte) {
  const u32 offset = row * RowBytes + byte;
  return int(offset ^ (offset / 128 % (RowBytes / 16) * 16));
}

/// The same for a tile of `Rows` rows of any width, in panels if it is wide.
template <int Rows, int RowBytes>
FOVEAL_INLINE constexpr int paneled(int row, int byte) {
  constexpr u32 kWidth = smaller(RowBytes, kPanelRowBytes);
  if constexpr (RowBytes == kWidth) return swizzled<kWidth>(row, byte);
  return int(byte / kWidth * (Rows * kWidth)) + swizzled<kWidth>(row, int(byte % kWidth));
}

/// Of an operand that was quantised beforehand. Each of its heads has its own copy of every array,
/// and tiles on the tensor's grid.
struct StagedStrides {
  i64 batch_bytes, head_bytes;
};

/// Where the arrays of an 8-bit operand hold one head of one sequence.
struct HeadPlace {
  i64 shift_bytes;
  int head;
  int first_slot;  ///< Among the tiles.

  static FOVEAL_INLINE HeadPlace staged(StagedStrides strides, int batch, int head, int first_key) {
    return {batch * strides.batch_bytes + head * strides.head_bytes, 0,
            int(u32(first_key) / kTileKeys)};
  }

  /// In an array with `size` elements to each tile, or to each head.
  template <class T>
  [[nodiscard]] FOVEAL_INLINE T* of_tile(T* array, int tile, int size) const {
    return shifted(array) + i64(first_slot + tile) * size;
  }
  template <class T>
  [[nodiscard]] FOVEAL_INLINE T* of_head(T* array, int size) const {
    return shifted(array) + i64(head) * size;
  }

 private:
  template <class T>
  FOVEAL_INLINE T* shifted(T* array) const {
    return reinterpret_cast<T*>(reinterpret_cast<u8*>(array) + shift_bytes);
  }
};

/// Q as INT8, if it was quantised beforehand: code * step is 4 times q, Mixed. A head has the codes
/// of its rows and then their steps, both for a number of rows that is a multiple of this.
inline constexpr int kStagedRowMultiple = 4;

FOVEAL_INLINE constexpr i64 query_steps_offset(int queries, int dim) {
  return i64(round_up(queries, kStagedRowMultiple)) * dim;
}

/// K as INT8: code * scale is k - mean, Mixed. Every sequence has its own heads and tiles, in the
/// order of the SequenceTable.
struct QuantizedKeys {
  u8* codes;      ///< [head][tile][key][dim]; each tile is paneled(), so a flat copy loads it.
  float* scales;  ///< [head][tile][kKeyScalesPerTile]
  float* means;   ///< [head][dim]
  StagedStrides strides;
};

/// The largest magnitudes among the seen keys of one head of one sequence.
struct HeadReach {
  float keys, values;
};

struct ChannelMap {
  float scale;
  float offset;
};

/// The channels of V that P·V computes.
FOVEAL_INLINE constexpr int padded_value_dim(int value_dim) {
  return larger(64, round_up(value_dim, 32));
}

/// One product makes at most 128 channels of a padded dim. These come before the last one's.
FOVEAL_INLINE constexpr int leading_channels(int dim) {
  return dim <= 128 ? 0 : dim == 160 ? 64 : 128;
}

/// Eight channels follow V's, so that P·V also sums the rounded weights. The even ones hold 1. The
/// odd ones hold 1 for a key that is not centred, and 0 for the others.
inline constexpr int kTallyChannels = 8;

FOVEAL_INLINE constexpr int value_tile_bytes(int value_dim) {
  return (padded_value_dim(value_dim) + kTallyChannels) * kTileKeys;
}

/// V as E4M3: v = code * scale + offset, or code * scale for a key that is not centred.
struct QuantizedValues {
  u8* codes;  ///< [head][tile][channel][key]; swizzled, with keys in operand_key() order.
  ChannelMap* channels;  ///< [head][tile dim]
  StagedStrides strides;
};

}  // namespace foveal::cuda
