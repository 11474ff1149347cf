// A preparation block's share of the work.
#pragma once

#include "cuda/device/prepare/params.hpp"
#include "cuda/device/quantize.cuh"

namespace foveal::cuda {

template <PrepareConfig Config>
struct Span {
  /// A tile is divided into 16 runs of channels and 8 sets of keys, one of each to a thread.
  static constexpr int kChannels = Config.tile_dim / 16;
  static constexpr int kKeys = kTileKeys / 8;
  static constexpr int kTileCodeBytes = kTileKeys * Config.tile_dim;
  using Token = Channels<Config.element, kChannels>;

  const PrepareParams& params;
  bool of_values;
  int head;
  int index;
  int first_tile;
  int end_tile;
  const u8* tokens;
  i64 token_stride_bytes;

  /// Neighbouring blocks take neighbouring heads, which most callers store side by side.
  FOVEAL_DEVICE Span(const PrepareParams& all, u32 block) : params(all) {
    constexpr u32 kOperands = Config.with_values ? 2 : 1;
    of_values = block % kOperands == 1;
    head = block / kOperands % params.heads;
    index = block / kOperands / params.heads;
    first_tile = index * params.span_tiles;
    end_tile = min(first_tile + params.span_tiles, tiles_per_head());
    const TensorView& tensor = of_values ? params.value : params.key;
    tokens = tensor.head_start(head);
    token_stride_bytes = tensor.token_stride_bytes;
  }

  FOVEAL_DEVICE int tiles_per_head() const { return ceil_div(params.keys, kTileKeys); }
  FOVEAL_DEVICE i64 tile_in_batch(int tile) const { return i64(head) * tiles_per_head() + tile; }

  /// Past the end the last key repeats: it changes no range, and no stale memory is ever read.
  FOVEAL_DEVICE Token token(int key, int first_channel) const {
    const int dim = of_values ? Config.value_dim : Config.key_dim;
    if (smaller(Config.key_dim, Config.value_dim) < Config.tile_dim && first_channel >= dim)
      return {};
    return load<Token>(tokens + min(key, params.keys - 1) * token_stride_bytes + 2 * first_channel);
  }

  FOVEAL_DEVICE ChannelSummary& summary(int span, int channel) const {
    const i64 row = (i64(of_values) * params.heads + head) * params.spans + span;
    return params.summaries[row * Config.tile_dim + channel];
  }

  /// Over all spans of the head, once the first kernel has run.
  FOVEAL_DEVICE ChannelSummary head_summary(int channel) const {
    ChannelSummary whole{0, infinity(), -infinity()};
#pragma unroll 8
    for (int span = 0; span < params.spans; ++span) merge(whole, summary(span, channel));
    return whole;
  }

  static FOVEAL_DEVICE void merge(ChannelSummary& whole, const ChannelSummary& part) {
    whole.share_of_mean += part.share_of_mean;  // Carries any NaN.
    whole.low = fminf(whole.low, part.low);
    whole.high = fmaxf(whole.high, part.high);
  }
};

}  // namespace foveal::cuda
