// The passes of the plain quantisers over a tensor, as the CPU and GPU kernels are told them.
#pragma once

#include "common/divisor.hpp"
#include "common/key_bits.hpp"
#include "common/quantizer_rules.hpp"

namespace foveal {

/// Some tokens and channels of one head: the work of a GPU block, or one item for a CPU thread.
struct QuantizerTile {
  int batch, head;
  int first_token, first_channel;
};

/// Neighbouring tiles take neighbouring heads, which most callers store side by side.
struct QuantizerTiles {
  static constexpr int kChannels = 64;

  int tokens, dim;
  int tile_tokens;
  Divisor across, heads, along;  ///< `across` counts tiles of kChannels, or is 1 for whole rows.
  int count;

  [[nodiscard]] FOVEAL_INLINE QuantizerTile operator[](int index) const {
    const int head = index / across, run = head / heads;
    return {run / along, head % heads, run % along * tile_tokens, index % across * kChannels};
  }
};

/// A view of [1, batch, heads, dim], or its absence.
FOVEAL_INLINE float of_channel(const ElementView& view, const QuantizerTile& tile, int channel,
                               float if_absent) {
  return view.present ? view.number(0, tile.batch, tile.head, channel) : if_absent;
}

/// Whether the last axis is contiguous, and can be moved `run` elements at a time.
FOVEAL_INLINE bool has_aligned_rows(const ElementView& view, int run) {
  const i64* strides = view.stride_bytes;
  const i64 element = view.dtype == DType::int8 ? 1 : bytes_of(view.dtype);
  const i64 starts = reinterpret_cast<i64>(view.data) | strides[0] | strides[1] | strides[2];
  return strides[3] == element && starts % (run * element) == 0;
}

/// Its tiles have whole rows, and hold whole groups.
struct Int8Pass {
  static constexpr int kTileTokens = 128;
  static constexpr int kMaxTileGroups = kTileTokens / 2;

  QuantizerTiles tiles;
  ElementView input, mean, codes, scales;
  TokenGroups groups;
  int scale_count;
  float multiplier;
  bool triton;

  /// `group` is counted from the start of the tile.
  FOVEAL_INLINE void write_scale(const QuantizerTile& tile, int group, float step) const {
    const int index = groups.of(tile.first_token) + group;
    if (group >= groups.of(kTileTokens) || index >= scale_count) return;
    encode(DType::float32, scales.at(0, tile.batch, tile.head, index), step);
  }
};

/// Normalises a floating input, or decodes an INT8 one, whose `scales` are those of its groups.
struct ConversionPass {
  static constexpr int kTileTokens = 128;

  QuantizerTiles tiles;
  ElementView input, mean, scales, output;
  TokenGroups groups;

  [[nodiscard]] FOVEAL_INLINE float step_of(const QuantizerTile& tile, int token) const {
    return decode(DType::float32, scales.at(0, tile.batch, tile.head, groups.of(token)));
  }
};

/// Packs `numbers` into a parcel's codes and scales, or unpacks them. Its tiles have whole rows.
struct ParcelPass {
  static constexpr int kTileTokens = 64;
  static constexpr int kLongestRun = 128;

  QuantizerTiles tiles;
  ElementView numbers, mean, codes, scales;
  int run_channels;  ///< A power of two.
  bool packs;

  [[nodiscard]] FOVEAL_INLINE u8* scale_at(const QuantizerTile& tile, int token, int run) const {
    return scales.at(tile.batch, tile.head, token, run);
  }
};

/// The statistics of each span, as [batch][head][span][dim].
struct SpanPass {
  static constexpr int kTileTokens = ChannelStatistics::kSpanTokens;

  QuantizerTiles tiles;
  ElementView input;
  ChannelStatistics* spans;

  [[nodiscard]] FOVEAL_INLINE ChannelStatistics& at(i64 batch, i64 head, int token,
                                                    int channel) const {
    const i64 first_span = (batch * tiles.heads.value() + head) * tiles.along.value();
    return spans[(first_span + token / kTileTokens) * tiles.dim + channel];
  }
};

/// Joins the spans of each channel, and writes whichever results are present.
struct ChannelPass {
  SpanPass source;
  i64 count;           ///< Of all the results' channels.
  i64 joined_batch;    ///< The batch items that share a result.
  ElementView mean;    ///< For FP8, its presence asks for centring.
  ElementView scales;  ///< Of FP8, or else powers of two.
  Fp8Channel* fp8;     ///< [batch][head][dim]
  float largest_code;

  FOVEAL_INLINE void finish(i64 index) const {
    const QuantizerTiles& tiles = source.tiles;
    const auto channel = int(index % tiles.dim);
    const i64 head = index / tiles.dim % tiles.heads.value();
    const i64 batch = index / tiles.dim / tiles.heads.value();

    const i64 tokens = joined_batch * tiles.tokens;
    ChannelStatistics whole = tokens == 0 ? ChannelStatistics{} : ChannelStatistics::of_nothing();
    double sum = 0;
    for (i64 item = batch; item < batch + joined_batch; ++item) {
#ifdef __CUDA_ARCH__
#pragma unroll 16
#endif
      for (int token = 0; token < tiles.tokens; token += SpanPass::kTileTokens) {
        const ChannelStatistics span = source.at(item, head, token, channel);
        whole.include(span);
        sum += span.weighted_sum;
      }
    }

    float centre = 0;
    if (mean.present) {
      centre = float(sum / (double(larger<i64>(tokens, 1)) * ChannelStatistics::kWeight));
      // Rounding could move the mean of a constant channel off its value.
      centre = smaller(larger(centre, whole.low), whole.high);
      encode(mean.dtype, mean.at(0, batch, head, channel), centre);
    }
    if (!scales.present) return;
    const float reach = larger_or_nan(whole.reach_from(centre), kLeastReach);
    if (fp8 != nullptr) fp8[index] = {centre, largest_code / reach};
    encode(DType::float32, scales.at(0, batch, head, channel),
           fp8 != nullptr ? reach / largest_code : power_of_two_scale(reach));
  }
};

struct Fp8Pass {
  static constexpr int kTileTokens = 256;
  static constexpr int kRunTokens = 16;  ///< They are permuted among themselves.

  QuantizerTiles tiles;
  ElementView input, codes;
  const Fp8Channel* channels;
  int padded_tokens;

  [[nodiscard]] FOVEAL_INLINE Fp8Channel channel_of(const QuantizerTile& tile, int channel) const {
    return channels[(i64(tile.batch) * tiles.heads.value() + tile.head) * tiles.dim + channel];
  }
};

/// One call's passes, in their order.
struct StatisticsPasses {
  ChannelPass channels;  ///< Its source comes first.
  Fp8Pass fp8;           ///< Has no tiles unless it is wanted.
};

}  // namespace foveal
