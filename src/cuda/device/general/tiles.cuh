// The general kernels' tiles of 64 by 64: reading, multiplying and writing them. Every thread of
// the block calls each function.
#pragma once

#include "cuda/device/base.cuh"
#include "cuda/device/general/params.hpp"

namespace foveal::cuda::general {

inline constexpr int kTile = kGeneralTile;
/// Marks a hidden key's weight. It is -0, and so adds nothing to a sum.
inline constexpr u32 kHiddenWeight = 0x80000000;

/// A thread's 4 rows and 4 columns of a tile.
using Patch = float[4][4];
/// Of a tile in shared memory. The padding spreads a column over the banks.
using Line = float[kTile + 4];

FOVEAL_DEVICE int patch_row() { return threadIdx.x / 16 * 4; }
FOVEAL_DEVICE int patch_column() { return threadIdx.x % 16 * 4; }

/// Stores the patch in a tile whose lines are its columns.
FOVEAL_DEVICE void put_columns(const Patch& patch, Line* tile) {
  FOVEAL_UNROLL
  for (int j = 0; j < 4; ++j) {
    store(tile[patch_column() + j] + patch_row(),
          Vector<float, 4>{patch[0][j], patch[1][j], patch[2][j], patch[3][j]});
  }
}

FOVEAL_DEVICE void get_columns(Patch& patch, const Line* tile) {
  FOVEAL_UNROLL
  for (int i = 0; i < 16; ++i)
    patch[i / 4][i % 4] = tile[patch_column() + i % 4][patch_row() + i / 4];
}

FOVEAL_DEVICE void add(Patch& sums, const Patch& part) {
  FOVEAL_UNROLL
  for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] += part[i / 4][i % 4];
}

/// Out of line: it is called from up to 128 places.
inline __device__ __noinline__ void store_element(DType dtype, u8* address, float value) {
  encode(dtype, address, value);
}

/// Up to a tile of tokens of one head of a tensor.
struct Tokens {
  const ElementView& tensor;
  DType dtype;  ///< The tensor's, as a constant where it is one.
  i64 batch, head;
  int first, end;
  int channels;
  float factor = 1;  ///< Of what is read.

  /// Calls keep(token, channel, value) for `Channels` of the channels, both counted within the
  /// tile. What lies past an end is 0.
  template <int Channels, class Keep>
  FOVEAL_DEVICE void read(int first_channel, Keep keep) const {
    constexpr int kTokensAtOnce = kGeneralThreads / Channels;
    const int channel = threadIdx.x % Channels;
    const u8* column = tensor.at(batch, head, first, first_channel + channel);
#pragma unroll 8
    for (int token = threadIdx.x / Channels; token < kTile; token += kTokensAtOnce) {
      const bool inside = first + token < end && first_channel + channel < channels;
      keep(token, channel,
           inside ? decode(dtype, column + token * tensor.stride_bytes[2]) * factor : 0);
    }
  }

  /// The patch's rows are tokens.
  FOVEAL_DEVICE void write(int first_channel, const Patch& patch) const {
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int token = first + patch_row() + i;
      if (token >= end) return;
      FOVEAL_UNROLL
      for (int j = 0; j < 4; ++j) {
        const int channel = first_channel + patch_column() + j;
        if (channel >= channels) continue;
        store_element(dtype, tensor.at(batch, head, token, channel), patch[i][j]);
      }
    }
  }
};

/// The same of K or V in a cache, for reading.
struct CachedTokens {
  const KeyPlaces& places;
  const StoredTokens& stored;
  int row;
  i64 head;
  int first, end;
  int channels;

  template <int Channels, class Keep>
  FOVEAL_DEVICE void read(int first_channel, Keep keep) const {
    const int channel = threadIdx.x % Channels;
#pragma unroll 1
    for (int token = threadIdx.x / Channels; token < kTile; token += kGeneralThreads / Channels) {
      const bool inside = first + token < end && first_channel + channel < channels;
      keep(
          token, channel,
          inside ? stored.number(places.at(row, first + token), head, first_channel + channel) : 0);
    }
  }
};

/// sums += left' · right over `Steps` lines. With `SkipHidden`, a hidden weight hides even a NaN.
template <int Steps, bool SkipHidden = false>
FOVEAL_DEVICE void multiply(Patch& sums, const Line* left, const Line* right) {
#pragma unroll 4
  for (int step = 0; step < Steps; ++step) {
    const auto a = load<Vector<float, 4>>(left[step] + patch_row());
    const auto b = load<Vector<float, 4>>(right[step] + patch_column());
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (SkipHidden && bits_of(a[i]) == kHiddenWeight) continue;
      FOVEAL_UNROLL
      for (int j = 0; j < 4; ++j) sums[i][j] = fmaf(a[i], b[j], sums[i][j]);
    }
  }
}

/// products[key][query] = query · key, or products[query][key] if `by_query`. `products` may be
/// `scratch`. Ends with a barrier.
template <class Keys>
FOVEAL_DEVICE void multiply_tokens(const Tokens& queries, const Keys& keys, Line* scratch,
                                   Line* products, bool by_query = false) {
  constexpr int kSteps = kTile / 2;  // Channels between two barriers.
  Line* query_lines = by_query ? scratch + kSteps : scratch;
  Line* key_lines = by_query ? scratch : scratch + kSteps;
  Patch sums = {};
  for (int first = 0; first < queries.channels; first += kSteps) {
    queries.read<kSteps>(first,
                         [&](int query, int channel, float x) { query_lines[channel][query] = x; });
    keys.template read<kSteps>(first,
                               [&](int key, int channel, float x) { key_lines[channel][key] = x; });
    __syncthreads();
    Patch part = {};  // Apart from the rest, so that long rows round less.
    multiply<kSteps>(part, scratch, scratch + kSteps);
    add(sums, part);
    __syncthreads();
  }
  put_columns(sums, products);
  __syncthreads();
}

/// sums[row][channel] += weights[token][row] * tokens[token][channel], for a tile of channels.
/// `scratch` is in use until the caller's next barrier.
template <class Source>
FOVEAL_DEVICE void multiply_weights(Patch& sums, const Line* weights, const Source& tokens,
                                    int first_channel, Line* scratch) {
  bool finite = true;
  tokens.template read<kTile>(first_channel, [&](int token, int channel, float x) {
    scratch[token][channel] = x;
    finite &= is_finite(x);
  });
  if (__syncthreads_and(finite)) {
    multiply<kTile>(sums, weights, scratch);
  } else {
    multiply<kTile, true>(sums, weights, scratch);
  }
}

}  // namespace foveal::cuda::general
