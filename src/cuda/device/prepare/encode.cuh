// The second pass over K and V: centre, scale, round and lay out. It runs backwards through blocks
// and tiles, to begin with what the first pass left in the L2 cache.
#pragma once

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

FOVEAL_DEVICE Quantum value_quantum(const ChannelSummary& channel) {
  const float mean = channel.share_of_mean;
  return {ptx::max_or_nan(fabsf(channel.high - mean), fabsf(mean - channel.low)), kE4m3Max};
}

/// Run by every block of V; the last of a head to finish writes its channel maps.
///
/// Centred 16-bit values lie on a grid, and rounding that grid to E4M3 errs more one way than the
/// other. Over many keys the bias would outgrow the result, so the offset takes up the codes' mean.
template <PrepareConfig Config>
FOVEAL_DEVICE void finish_values(const Span<Config>& span, const ChannelSummary* summaries) {
  const PrepareParams& params = span.params;
  __threadfence();  // This block's code sums must be visible before it counts as finished.
  __syncthreads();
  const bool last = __syncthreads_or(
      threadIdx.x == 0 && atomicAdd(params.finished_spans + span.head, 1) == params.spans - 1);
  const int channel = threadIdx.x;
  if (!last || channel >= Config.tile_dim) return;
  __threadfence();

  float code_sum = 0;
#pragma unroll 8
  for (int i = 0; i < params.spans; ++i) code_sum += __ldcg(&span.summary(i, channel).code_sum);
  const float step = value_quantum(summaries[channel]).step;
  params.quantized_values.channels[i64(span.head) * Config.tile_dim + channel] = {
      step, summaries[channel].share_of_mean - step * (code_sum / params.keys)};
}

/// A thread takes 16 consecutive keys, which make one 16-byte chunk of each transposed row.
template <PrepareConfig Config>
FOVEAL_DEVICE void encode_values(const Span<Config>& span, const ChannelSummary* summaries) {
  using Work = Span<Config>;
  const int first_channel = threadIdx.x / 8 * Work::kChannels;
  const int first_key = threadIdx.x % 8 * Work::kKeys;
  float means[Work::kChannels], inverses[Work::kChannels], code_sums[Work::kChannels] = {};
  FOVEAL_UNROLL
  for (int c = 0; c < Work::kChannels; ++c) {
    means[c] = summaries[first_channel + c].share_of_mean;
    inverses[c] = value_quantum(summaries[first_channel + c]).inverse;
  }

  for (int tile = span.end_tile - 1; tile >= span.first_tile; --tile) {
    const auto key_at = [&](int position) {
      return tile * kTileKeys + first_key + operand_key(position);
    };
    typename Work::Token tokens[Work::kKeys];
    Vector<u32, 4> real_bytes{};  // Keys past the end get code 0.
    FOVEAL_UNROLL
    for (int i = 0; i < Work::kKeys; ++i) {
      tokens[i] = span.token(key_at(i), first_channel);
      if (key_at(i) < span.params.keys) real_bytes[i / 4] |= 0xFFU << i % 4 * 8;
    }
    u8* codes =
        span.params.quantized_values.codes + span.tile_in_batch(tile) * Work::kTileCodeBytes;
    FOVEAL_UNROLL
    for (int c = 0; c < Work::kChannels; ++c) {
      const auto scaled = [&](int i) { return (tokens[i][c] - means[c]) * inverses[c]; };
      Vector<u32, 4> chunk;
      u32 sums = 0;  // Eight codes each: float16 holds that, with errors far below a code's own.
      FOVEAL_UNROLL
      for (int word = 0; word < 4; ++word) {
        const int i = 4 * word;
        chunk[word] = real_bytes[word] &
                      ptx::pack_e4m3(scaled(i), scaled(i + 1), scaled(i + 2), scaled(i + 3));
        sums = ptx::add_pair<DType::float16>(sums, ptx::unpack_e4m3(u16(chunk[word])));
        sums = ptx::add_pair<DType::float16>(sums, ptx::unpack_e4m3(u16(chunk[word] >> 16)));
      }
      code_sums[c] +=
          ptx::unpack_pair<DType::float16>(sums, 0) + ptx::unpack_pair<DType::float16>(sums, 1);
      store(codes + swizzled<kTileKeys>(first_channel + c, first_key), chunk);
    }
  }

  FOVEAL_UNROLL
  for (int c = 0; c < Work::kChannels; ++c) {
    FOVEAL_UNROLL
    for (int lanes = 1; lanes < 8; lanes *= 2) {
      code_sums[c] += __shfl_xor_sync(kAllLanes, code_sums[c], lanes);
    }
    if (first_key == 0) span.summary(span.index, first_channel + c).code_sum = code_sums[c];
  }
  finish_values(span, summaries);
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
