// A preparation block's share of the work.
#pragma once

#include "cuda/device/cache/codes.cuh"
#include "cuda/device/find_sequence.cuh"
#include "cuda/device/prepare/params.hpp"
#include "cuda/device/ptx/sync.cuh"
#include "cuda/device/quantize.cuh"

namespace foveal::cuda {

template <PrepareConfig Config>
struct Span {
  /// A tile is divided into runs of channels and 8 sets of keys, one of each to a thread.
  static constexpr int kRuns = Config.threads() / 8;
  static constexpr int kChannels = Config.tile_dim() / kRuns;
  static constexpr int kKeys = kTileKeys / 8;
  using Token = Channels<wide_type(Config.input), kChannels>;

  const PrepareParams& params;
  bool of_values;
  int head;          ///< Counted through all sequences.
  int keys;          ///< Of the sequence.
  int index, count;  ///< Among the spans of the head.
  int first_span;    ///< These two are the head's, in the lines of spans and seen keys.
  int first_seen;
  HeadPlace place;  ///< In the result.
  int first_tile, end_tile;
  const u8* tokens;
  i64 token_stride_bytes;
  int cache_row, cache_head, first_key;  ///< In place of those two, for a cache.

  /// Neighbouring blocks take neighbouring heads, which most callers store side by side.
  FOVEAL_DEVICE Span(const PrepareParams& all, u32 block) : params(all) {
    constexpr u32 kOperands = Config.operands();
    const Divisor heads = params.key.heads;
    const int own_head = int(block / kOperands) % heads, number = int(block / kOperands) / heads;
    const int entry = find_sequence<Config.ragged>(params.table, kSpans, number);
    const TiledSequence sequence = params.table.at<Config.ragged>(entry);
    of_values = !Config.with_keys || block % kOperands == 1;
    head = entry * heads.value() + own_head;
    keys = sequence.band.keys;
    index = number - sequence.before[kSpans];
    count = sequence.sizes[kSpans];
    first_span = sequence.first(kSpans, heads.value(), own_head);
    if constexpr (Config.staged) {
      place = HeadPlace::staged(
          Config.with_keys ? params.quantized_keys.strides : params.quantized_values.strides,
          sequence.batch, own_head, 0);
    } else {
      place = {0, head, sequence.first(kTiles, heads.value(), own_head)};
    }
    first_seen = params.seen.first(sequence, own_head);
    const int tiles = sequence.sizes[kTiles];
    first_tile = index * span_tiles(tiles);
    end_tile = min(first_tile + span_tiles(tiles), tiles);
    const TensorView& tensor = of_values ? params.value : params.key;
    token_stride_bytes = tensor.token_stride_bytes;
    tokens = tensor.head_start(sequence.batch * heads.value() + own_head) +
             sequence.first_key * token_stride_bytes;
    if constexpr (Config.cache.present) {
      cache_row = count == 0 ? 0 : places().row_of(sequence.index, sequence.batch);
      cache_head = own_head;
      first_key = sequence.first_key;
    }
  }

  FOVEAL_DEVICE KeyPlaces places() const { return known_places<Config.cache>(params.cache.places); }

  template <StoredFormat Format, int Dim>
  FOVEAL_DEVICE Token cached_token(const StoredTokens& stored, int key, int first_channel) const {
    constexpr int kRun = 8;
    StoredChannels<Format, Dim, kRun> channels;
    channels.fetch(stored, places().at(cache_row, first_key + key), cache_head,
                   first_channel / kRun * kRun);
    const auto pairs = channels.template numbers<wide_type(Config.input)>(0).pairs;
    if constexpr (kChannels == kRun)
      return {pairs};
    else
      return first_channel % kRun == 0 ? Token{{pairs[0], pairs[1]}} : Token{{pairs[2], pairs[3]}};
  }

  /// The host launches as many blocks as ragged sequences could need.
  FOVEAL_DEVICE bool is_spare() const { return Config.ragged && count == 0; }

  /// Past the end the last key repeats: it changes no range, and no stale memory is ever read.
  FOVEAL_DEVICE Token token(int tile, int key, int first_channel) const {
    const int dim = of_values ? Config.value_dim : Config.key_dim;
    if (smaller(Config.key_dim, Config.value_dim) < Config.tile_dim() && first_channel >= dim)
      return {};
    const int index = min(tile * kTileKeys + key, keys - 1);
    if constexpr (Config.cache.present) {
      return of_values ? cached_token<Config.cache.values, Config.value_dim>(params.cache.values,
                                                                             index, first_channel)
                       : cached_token<Config.cache.keys, Config.key_dim>(params.cache.keys, index,
                                                                         first_channel);
    } else {
      return load_channels<Config.input, kChannels>(tokens + index * token_stride_bytes +
                                                    bytes_of(Config.input) * first_channel);
    }
  }

  /// 0 if no query sees that key.
  FOVEAL_DEVICE float of_first_key(int channel) const {
    if (!sees(0, 0)) return 0;
    const Token run = token(0, 0, channel / kChannels * kChannels);
    u32 found = 0;  // An index would put the run on the stack.
    FOVEAL_UNROLL
    for (int c = 0; c < kChannels; ++c) found |= bits_of(run[c]) & -u32(c == channel % kChannels);
    return float_from_bits(found);
  }

  /// No result depends on the codes of such a tile.
  FOVEAL_DEVICE bool is_dead(int tile) const {
    return Config.with_seen && !Config.staged && !params.seen.bits[first_seen + tile].any();
  }

  FOVEAL_DEVICE bool sees(int tile, int key) const {
    if constexpr (Config.with_seen) return params.seen.bits[first_seen + tile].has(key);
    return tile * kTileKeys + key < keys;
  }

  /// Bit 2i says whether some query sees key set + 8i of the tile.
  FOVEAL_DEVICE u32 seen_of_set(int tile, int set) const {
    const int word = KeyBits::word_of(set);
    const u32 both = Config.with_seen ? params.seen.bits[first_seen + tile].words[word]
                                      : KeyBits::word_below(word, keys - tile * kTileKeys);
    return both >> set % 2 & 0x55555555;
  }

  FOVEAL_DEVICE ChannelSummary& summary(int span, int channel) const {
    const i64 row = (Config.with_keys && of_values ? params.all_spans : 0) + first_span + span;
    return params.summaries[row * Config.tile_dim() + channel];
  }

  FOVEAL_DEVICE float& code_sum(int span, int channel) const {
    return params.code_sums[i64(first_span + span) * Config.tile_dim() + channel];
  }

  /// Over all spans of the head, once the first kernel has run.
  FOVEAL_DEVICE ChannelSummary head_summary(int channel) const {
    ChannelSummary whole{0, infinity(), -infinity(), 0};
#pragma unroll 8
    for (int span = 0; span < count; ++span) merge(whole, summary(span, channel));
    if constexpr (Config.with_seen) whole.share_of_mean *= float(keys) / max(whole.keys, 1);
    return whole;
  }

  static FOVEAL_DEVICE void merge(ChannelSummary& whole, const ChannelSummary& part) {
    whole.share_of_mean += part.share_of_mean;  // Carries any NaN.
    whole.low = fminf(whole.low, part.low);
    whole.high = fmaxf(whole.high, part.high);
    whole.keys += part.keys;
  }
};

}  // namespace foveal::cuda
