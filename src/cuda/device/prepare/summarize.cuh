// The first pass over K and V: the mean and range of each channel.
#pragma once

#include "cuda/device/prepare/span.cuh"

namespace foveal::cuda {

/// The extremes of each channel over some tokens. A NaN becomes both.
template <DType E, int Count>
struct ChannelRange {
  Channels<E, Count> low, high;

  FOVEAL_DEVICE explicit ChannelRange(const Channels<E, Count>& first) : low(first), high(first) {}

  FOVEAL_DEVICE void include(const Channels<E, Count>& token) {
    FOVEAL_UNROLL
    for (int i = 0; i < Count / 2; ++i) {
      low.pairs[i] = ptx::min_pair<E>(low.pairs[i], token.pairs[i]);
      high.pairs[i] = ptx::max_pair<E>(high.pairs[i], token.pairs[i]);
    }
  }
};

template <PrepareConfig Config>
FOVEAL_DEVICE void summarize(const PrepareParams& params) {
  using Work = Span<Config>;
  const Work span(params, blockIdx.x);
  const int first_channel = threadIdx.x % 16 * Work::kChannels;
  const int key_set = threadIdx.x / 16;
  if (span.index == 0 && threadIdx.x == 0) params.counts[span.head] = {};

  // Dividing each term, not the sum, keeps large values from overflowing.
  const float key_weight = 1.0F / params.keys;
  float shares[Work::kChannels] = {};
  ChannelRange range(span.token(span.first_tile * kTileKeys, first_channel));
  for (int tile = span.first_tile; tile < span.end_tile; ++tile) {
    const auto key_of = [&](int i) { return tile * kTileKeys + key_set + 8 * i; };
    typename Work::Token tokens[Work::kKeys];
    FOVEAL_UNROLL
    for (int i = 0; i < Work::kKeys; ++i) tokens[i] = span.token(key_of(i), first_channel);
    FOVEAL_UNROLL
    for (int i = 0; i < Work::kKeys; ++i) {
      const float weight = key_of(i) < params.keys ? key_weight : 0;
      range.include(tokens[i]);
      FOVEAL_UNROLL
      for (int c = 0; c < Work::kChannels; ++c) shares[c] = fmaf(tokens[i][c], weight, shares[c]);
    }
  }

  __shared__ ChannelSummary parts[8][Config.tile_dim];
  FOVEAL_UNROLL
  for (int c = 0; c < Work::kChannels; ++c) {
    parts[key_set][first_channel + c] = {shares[c], range.low[c], range.high[c]};
  }
  __syncthreads();
  if (const int channel = threadIdx.x; channel < Config.tile_dim) {
    ChannelSummary whole = parts[0][channel];
    FOVEAL_UNROLL
    for (int set = 1; set < 8; ++set) Work::merge(whole, parts[set][channel]);
    span.summary(span.index, channel) = whole;
  }
}

}  // namespace foveal::cuda
