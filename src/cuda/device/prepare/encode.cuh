// The second pass over K and V: centre, scale, round and lay out. It runs backwards through blocks
// and tiles, to begin with what the first pass left in the L2 cache.
#pragma once

#include "cuda/device/prepare/encode_values.cuh"
#include "cuda/device/prepare/span.cuh"
#include "cuda/device/ptx/thread.cuh"

namespace foveal::cuda {

/// The largest over the 32 keys that share a scale. They are one warp's, or two's in a wide head.
template <PrepareConfig Config>
FOVEAL_DEVICE float reach_of_scale(float own) {
  // As unsigned integers, magnitudes keep their order and NaN is the largest.
  u32 reach = ptx::warp_max(__float_as_uint(own));
  if constexpr (Span<Config>::kRuns == 32) {
    __shared__ u32 reaches[2 * kKeyScalesPerTile];
    __syncthreads();
    if (threadIdx.x % 32 == 0) reaches[threadIdx.x / 32] = reach;
    __syncthreads();
    reach = max(reach, reaches[threadIdx.x / 32 ^ 1]);
  }
  return __uint_as_float(reach);
}

template <PrepareConfig Config>
FOVEAL_DEVICE void encode_keys(const Span<Config>& span, const ChannelSummary* summaries) {
  using Work = Span<Config>;
  constexpr int kDim = Config.tile_dim();
  const QuantizedKeys& result = span.params.quantized_keys;
  if (span.index == 0 && threadIdx.x < kDim) {
    span.place.of_head(result.means, kDim)[threadIdx.x] = summaries[threadIdx.x].share_of_mean;
  }

  const int first_channel = threadIdx.x % Work::kRuns * Work::kChannels;
  const int key_set = threadIdx.x / Work::kRuns;
  float means[Work::kChannels];
  FOVEAL_UNROLL
  for (int c = 0; c < Work::kChannels; ++c) means[c] = summaries[first_channel + c].share_of_mean;
  // A NaN in the head reaches every scale, even one whose own keys are all unseen.
  float least_reach = 0;
  FOVEAL_UNROLL
  for (const float mean : means) least_reach += Config.with_seen ? 0 * mean : 0;

  for (int tile = span.end_tile - 1; tile >= span.first_tile; --tile) {
    if (span.is_dead(tile)) continue;
    typename Work::Token tokens[Work::kKeys];
    FOVEAL_UNROLL
    for (int i = 0; i < Work::kKeys; ++i)
      tokens[i] = span.token(tile, key_set + 8 * i, first_channel);
    const u32 seen = Config.with_seen ? span.seen_of_set(tile, key_set) : KeyBits::kAll;
    Mixed<Work::kChannels> keys[Work::kKeys];
    float reach = least_reach;
    FOVEAL_UNROLL
    for (int i = 0; i < Work::kKeys; ++i) {
      keys[i] = Mixed<Work::kChannels>::of(tokens[i], means);
      if (seen >> 2 * i & 1) reach = ptx::max_or_nan(reach, keys[i].reach());
    }
    const Quantum quantum(reach_of_scale<Config>(reach), kInt8Max);

    if (threadIdx.x % (2 * Work::kRuns) == 0)
      span.place.of_tile(result.scales, tile, kKeyScalesPerTile)[key_set / 2] = quantum.step;
    u8* codes = span.place.of_tile(result.codes, tile, kTileKeys * kDim) +
                paneled<kTileKeys, kDim>(key_set, first_channel);
    FOVEAL_UNROLL
    for (int i = 0; i < Work::kKeys; ++i) {
      auto token = keys[i].int8_codes(quantum.inverse);
      if (Config.staged && (seen >> 2 * i & 1) == 0) token = {};
      store(codes + 8 * i * smaller(kDim, kPanelRowBytes), token);
    }
  }
}

template <PrepareConfig Config>
FOVEAL_DEVICE void write_reach(const Span<Config>& span, const ChannelSummary* summaries) {
  if (threadIdx.x >= 32) return;
  float reach = 0;
  for (int channel = threadIdx.x; channel < Config.tile_dim(); channel += 32)
    reach = fmaxf(reach, fmaxf(summaries[channel].high, -summaries[channel].low));
  reach = __uint_as_float(ptx::warp_max(__float_as_uint(fabsf(reach))));
  HeadReach& head = span.params.reaches[span.head];
  if (threadIdx.x == 0) (span.of_values ? head.values : head.keys) = reach;
}

template <PrepareConfig Config>
FOVEAL_DEVICE void encode(const PrepareParams& params) {
  ptx::take_place_in_queue();
  const Span<Config> span(params, gridDim.x - 1 - blockIdx.x);
  if (span.is_spare()) return;
  __shared__ ChannelSummary summaries[Config.tile_dim()];
  float anchor = 0;
  if (threadIdx.x < Config.tile_dim()) {
    if (Config.values == ValueWork::quantize && span.of_values)
      anchor = span.of_first_key(threadIdx.x);
    summaries[threadIdx.x] = span.head_summary(threadIdx.x);
  }
  __syncthreads();
  if (Config.values == ValueWork::reach && span.index == 0) write_reach(span, summaries);
  if (!span.of_values) {
    encode_keys(span, summaries);
  } else if constexpr (Config.values == ValueWork::quantize) {
    encode_values(span, summaries, anchor);
  }
}

}  // namespace foveal::cuda
