// The second pass over K and V: centre, scale, round and lay out. It runs backwards through blocks
// and tiles, to begin with what the first pass left in the L2 cache.
#pragma once

#include "cuda/device/prepare/encode_values.cuh"
#include "cuda/device/prepare/span.cuh"

namespace foveal::cuda {

/// A warp takes the 32 keys of a tile that share a scale.
template <PrepareConfig Config>
FOVEAL_DEVICE void encode_keys(const Span<Config>& span, const ChannelSummary* summaries) {
  using Work = Span<Config>;
  const QuantizedKeys& result = span.params.quantized_keys;
  if (span.index == 0 && threadIdx.x < Config.tile_dim) {
    result.means[i64(span.head) * Config.tile_dim + threadIdx.x] =
        summaries[threadIdx.x].share_of_mean;
  }

  const int first_channel = threadIdx.x % 16 * Work::kChannels;
  const auto key_of = [&](int i) { return int(threadIdx.x / 16) + 8 * i; };
  float means[Work::kChannels];
  FOVEAL_UNROLL
  for (int c = 0; c < Work::kChannels; ++c) means[c] = summaries[first_channel + c].share_of_mean;

  for (int tile = span.end_tile - 1; tile >= span.first_tile; --tile) {
    typename Work::Token tokens[Work::kKeys];
    FOVEAL_UNROLL
    for (int i = 0; i < Work::kKeys; ++i) {
      tokens[i] = span.token(tile * kTileKeys + key_of(i), first_channel);
    }
    Mixed<Work::kChannels> keys[Work::kKeys];
    float reach = 0;
    FOVEAL_UNROLL
    for (int i = 0; i < Work::kKeys; ++i) {
      keys[i] = Mixed<Work::kChannels>::of(tokens[i], means);
      reach = ptx::max_or_nan(reach, keys[i].reach());
    }
    // As unsigned integers, magnitudes keep their order and NaN is the largest.
    const Quantum quantum(__uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(reach))),
                          kInt8Max);

    const i64 slot = span.tile_in_batch(tile);
    if (threadIdx.x % 32 == 0)
      result.scales[slot * kKeyScalesPerTile + threadIdx.x / 32] = quantum.step;
    u8* codes = result.codes + slot * Work::kTileCodeBytes +
                swizzled<Config.tile_dim>(key_of(0), first_channel);
    FOVEAL_UNROLL
    for (int i = 0; i < Work::kKeys; ++i) {
      store(codes + 8 * i * Config.tile_dim, keys[i].int8_codes(quantum.inverse));
    }
  }
}

template <PrepareConfig Config>
FOVEAL_DEVICE void encode(const PrepareParams& params) {
  const Span<Config> span(params, gridDim.x - 1 - blockIdx.x);
  __shared__ ChannelSummary summaries[Config.tile_dim];
  if (threadIdx.x < Config.tile_dim) summaries[threadIdx.x] = span.head_summary(threadIdx.x);
  __syncthreads();
  if (span.of_values) {
    encode_values(span, summaries);
  } else {
    encode_keys(span, summaries);
  }
}

}  // namespace foveal::cuda
