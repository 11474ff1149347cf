// V to E4M3, in the layout of QuantizedValues.
#pragma once

#include "cuda/device/prepare/span.cuh"

namespace foveal::cuda {

/// The step grows by up to an eighth, so that `anchor` has an exact code. That is the first key's
/// value: where a sink lies, its rounding would be most of the error.
template <PrepareConfig Config>
FOVEAL_DEVICE Quantum value_quantum(const ChannelSummary& channel, float anchor) {
  constexpr float kLargest = Config.largest_value_code, kSmallestNormalCode = 0x1p-6F;
  constexpr u32 kCodeBits = 0x7FF00000;
  if (channel.keys == 0) return {0, kLargest};
  const float mean = channel.share_of_mean;
  const float centred = ptx::max_or_nan(fabsf(channel.high - mean), fabsf(mean - channel.low));
  const Quantum tight(ptx::max_or_nan(centred, fmaxf(channel.high, -channel.low)), kLargest);
  const float steps = fabsf(anchor) * tight.inverse;
  if (!(steps >= kSmallestNormalCode)) return tight;
  return {fabsf(anchor) * ptx::reciprocal(float_from_bits(bits_of(steps) & kCodeBits)), 1};
}

/// Run by every block of V; the last of a head to finish writes its channel maps.
///
/// Centred 16-bit values lie on a grid, and rounding that grid to E4M3 errs more one way than the
/// other. Over many keys the bias would outgrow the result, so the offset takes up the codes' mean.
template <PrepareConfig Config>
FOVEAL_DEVICE void finish_values(const Span<Config>& span, const ChannelSummary* summaries,
                                 const float* steps) {
  const PrepareParams& params = span.params;
  __threadfence();  // This block's code sums must be visible before it counts as finished.
  __syncthreads();
  const bool last = __syncthreads_or(
      threadIdx.x == 0 && atomicAdd(&params.counts[span.head].finished_spans, 1) == span.count - 1);
  const int channel = threadIdx.x;
  if (!last || channel >= Config.tile_dim()) return;
  __threadfence();

  float code_sum = 0;
#pragma unroll 8
  for (int i = 0; i < span.count; ++i) code_sum += __ldcg(&span.code_sum(i, channel));
  const float step = steps[channel];
  const float mean = summaries[channel].share_of_mean;
  const int uncentred = __ldcg(&params.counts[span.head].uncentred_keys);
  const float centred = max(1, summaries[channel].keys - uncentred);
  span.place.of_head(params.quantized_values.channels, Config.tile_dim())[channel] = {
      step, mean + (mean * (uncentred / centred) - step * (code_sum / centred))};
}

inline constexpr u8 kE4m3One = 0x38;

/// Finds the keys whose value is under half as long as it would be once centred, such as a sink's.
/// Centring would turn that value into the mean's opposite, and add an error in scale with the
/// mean. The first key, which is exact as it is, need only be under 1.4 times as long.
/// Returns a byte for each of the thread's keys: kE4m3One to leave it as it is, or else 0.
template <PrepareConfig Config>
FOVEAL_DEVICE Vector<u32, 4> find_uncentred(
    const Span<Config>& span, int tile,
    const typename Span<Config>::Token (&tokens)[Span<Config>::kKeys],
    const ChannelSummary* channels) {
  using Work = Span<Config>;
  __shared__ Vector<float, 4> margins[Work::kRuns][4][8];  // [channels][quarter][keys]
  __shared__ Vector<u32, 4> marks[8];
  const float lenience = tile == 0 && threadIdx.x % 8 == 0 ? 3.5F : 0;
  FOVEAL_UNROLL
  for (int quarter = 0; quarter < 4; ++quarter) {
    Vector<float, 4> margin{};  // |v - mean|^2 - 4 |v|^2
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      FOVEAL_UNROLL
      for (int c = 0; c < Work::kChannels; ++c) {
        const float value = tokens[4 * quarter + i][c], mean = channels[c].share_of_mean;
        margin[i] = fmaf(fmaf(-3, value, mean), value + mean, margin[i]);
        if (quarter == 0 && i == 0) margin[i] = fmaf(lenience * value, value, margin[i]);
      }
    }
    margins[threadIdx.x / 8][quarter][threadIdx.x % 8] = margin;
  }
  __syncthreads();

  const int run = threadIdx.x / 16 % 8, position = threadIdx.x % 16;
  float margin = 0;
  FOVEAL_UNROLL
  for (const auto& part : margins) margin += part[position / 4][run][position % 4];
  const bool mine = threadIdx.x < kTileKeys;
  const bool uncentred =
      mine && span.sees(tile, 16 * run + operand_key(position)) && margin > 0 && is_finite(margin);
  if (mine) reinterpret_cast<u8*>(marks)[threadIdx.x] = uncentred ? kE4m3One : 0;
  const int count = __syncthreads_count(uncentred);
  if (threadIdx.x == 0 && count > 0)
    atomicAdd(&span.params.counts[span.head].uncentred_keys, count);
  return marks[threadIdx.x % 8];
}

/// A thread takes 16 consecutive keys, which make one 16-byte chunk of each transposed row.
template <PrepareConfig Config>
FOVEAL_DEVICE void encode_values(const Span<Config>& span, const ChannelSummary* summaries,
                                 float anchor) {
  using Work = Span<Config>;
  constexpr int kValueDim = padded_value_dim(Config.value_dim);
  const int first_channel = threadIdx.x / 8 * Work::kChannels;
  const int first_key = threadIdx.x % 8 * Work::kKeys;
  // In shared memory, since the tokens take most of the registers.
  __shared__ float steps[Config.tile_dim()], inverses[Config.tile_dim()];
  if (threadIdx.x < Config.tile_dim()) {
    const Quantum quantum = value_quantum<Config>(summaries[threadIdx.x], anchor);
    steps[threadIdx.x] = quantum.step, inverses[threadIdx.x] = quantum.inverse;
  }
  const ChannelSummary* channels = summaries + first_channel;
  float code_sums[Work::kChannels] = {};

  for (int tile = span.end_tile - 1; tile >= span.first_tile; --tile) {
    if (span.is_dead(tile)) continue;
    typename Work::Token tokens[Work::kKeys];
    Vector<u32, 4> real_bytes{};  // Unseen keys get code 0.
    FOVEAL_UNROLL
    for (int i = 0; i < Work::kKeys; ++i) {
      tokens[i] = span.token(tile, first_key + operand_key(i), first_channel);
      if (span.sees(tile, first_key + operand_key(i))) real_bytes[i / 4] |= 0xFFU << i % 4 * 8;
    }
    u8* codes = span.place.of_tile(span.params.quantized_values.codes, tile,
                                   value_tile_bytes(Config.value_dim));
    const Vector<u32, 4> uncentred = find_uncentred(span, tile, tokens, channels);
    if (const int tally = threadIdx.x / 8; tally < kTallyChannels) {
      constexpr u32 kOnes = 0x01010101U * kE4m3One;
      store(codes + swizzled<kTileKeys>(kValueDim + tally, first_key),
            tally % 2 == 0 ? Vector<u32, 4>{kOnes, kOnes, kOnes, kOnes} : uncentred);
    }
    if (first_channel >= kValueDim) continue;
    float centring[Work::kKeys];
    FOVEAL_UNROLL
    for (int i = 0; i < Work::kKeys; ++i)
      centring[i] = (uncentred[i / 4] >> i % 4 * 8 & 0xFF) == 0 ? 1 : 0;
    FOVEAL_UNROLL
    for (int c = 0; c < Work::kChannels; ++c) {
      const float mean = channels[c].share_of_mean, inverse = inverses[first_channel + c];
      const auto scaled = [&](int i) { return fmaf(centring[i], -mean, tokens[i][c]) * inverse; };
      Vector<u32, 4> chunk;
      u32 sums = 0;  // Eight codes each: float16 holds that, with errors far below a code's own.
      FOVEAL_UNROLL
      for (int word = 0; word < 4; ++word) {
        const int i = 4 * word;
        chunk[word] = real_bytes[word] &
                      ptx::pack_e4m3(scaled(i), scaled(i + 1), scaled(i + 2), scaled(i + 3));
        sums = ptx::add_pair<DType::float16>(
            sums, ptx::unpack_float8<DType::float8_e4m3fn>(u16(chunk[word])));
        sums = ptx::add_pair<DType::float16>(
            sums, ptx::unpack_float8<DType::float8_e4m3fn>(u16(chunk[word] >> 16)));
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
    if (first_key == 0) span.code_sum(span.index, first_channel + c) = code_sums[c];
  }
  finish_values(span, summaries, steps);
}

}  // namespace foveal::cuda
