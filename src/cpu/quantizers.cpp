#include "cpu/quantizers.hpp"

#include <algorithm>
#include <array>

#include "cpu/threads.hpp"

namespace foveal::cpu {
namespace {

constexpr int kChannels = QuantizerTiles::kChannels;

/// A tile's channels of one token. Those past the head dim hold 0, so that loops have one length.
using Row = std::array<float, kChannels>;

/// Calls `body` with a constant of the type, which takes the choice out of its loops.
template <class Body>
void with_floating(DType dtype, const Body& body) {
  if (dtype == DType::bfloat16) return body(std::integral_constant<DType, DType::bfloat16>{});
  if (dtype == DType::float16) return body(std::integral_constant<DType, DType::float16>{});
  body(std::integral_constant<DType, DType::float32>{});
}

/// One tile's view of the tensors.
struct Window : QuantizerTile {
  int end_token, width;

  Window(const QuantizerTiles& tiles, const QuantizerTile& tile)
      : QuantizerTile(tile),
        end_token(smaller(first_token + tiles.tile_tokens, tiles.tokens)),
        width(smaller(kChannels, tiles.dim - first_channel)) {}

  [[nodiscard]] u8* start(const ElementView& view, int token) const {
    return view.at(batch, head, token, first_channel);
  }

  [[nodiscard]] Row channels(const ElementView& view, float if_absent) const {
    Row row{};
    for (int c = 0; c < width; ++c) row[c] = of_channel(view, *this, first_channel + c, if_absent);
    return row;
  }

  [[nodiscard]] Row read(const ElementView& view, int token) const {
    Row row{};
    const u8* first = start(view, token);
    const i64 stride = view.stride_bytes[3];
    if (view.dtype == DType::int8) {
      for (int c = 0; c < width; ++c) row[c] = static_cast<signed char>(first[c * stride]);
    } else {
      with_floating(view.dtype, [&](auto dtype) {
        for (int c = 0; c < width; ++c) row[c] = decode(dtype, first + c * stride);
      });
    }
    return row;
  }

  void write(const ElementView& view, int token, const Row& row) const {
    u8* first = start(view, token);
    with_floating(view.dtype, [&, stride = view.stride_bytes[3], count = width](auto dtype) {
      for (int c = 0; c < count; ++c) encode(dtype, first + c * stride, row[c]);
    });
  }
};

template <class Pass>
void run_tiles(void (*run_tile)(const Pass&, const Window&), const Pass& pass, int threads) {
  parallel_for(usable_threads(threads), pass.tiles.count, [&](i64 index, int) {
    run_tile(pass, Window(pass.tiles, pass.tiles[static_cast<int>(index)]));
  });
}

template <bool Triton>
void encode_int8(const Int8Pass& pass, const Window& tile) {
  using Scale = Int8Scale<Triton>;
  const auto for_each_row = [&](const auto& visit) {
    for (QuantizerTile at = tile; at.first_channel < pass.tiles.dim;
         at.first_channel += kChannels) {
      const Window window(pass.tiles, at);
      const Row mean = window.channels(pass.mean, 0);
      for (int token = tile.first_token; token < tile.end_token; ++token) {
        Row row = window.read(pass.input, token);
        with_floating(pass.input.dtype, [&](auto dtype) {
          const auto round = [&](float x) { return rounded_to(dtype, x); };
          for (int c = 0; c < kChannels; ++c) {
            row[c] = Scale::prepared(row[c], mean[c], pass.multiplier, round);
          }
        });
        visit(window, token, pass.groups.of(token - tile.first_token), row);
      }
    }
  };

  // As integers, magnitudes keep their order and NaN is the largest.
  std::array<u32, Int8Pass::kMaxTileGroups> reaches{};
  for_each_row([&](const Window&, int, int group, const Row& row) {
    u32 reach = reaches[group];
    for (const float value : row) reach = larger(reach, bits_of(magnitude_of(value)));
    reaches[group] = reach;
  });
  const auto scale_of = [&](int group) {
    return Scale(float_from_bits(reaches[group]), pass.groups);
  };
  for (int group = 0; group < Int8Pass::kMaxTileGroups; ++group) {
    pass.write_scale(tile, group, scale_of(group).step());
  }
  for_each_row([&](const Window& window, int token, int group, const Row& row) {
    std::array<u8, kChannels> codes{};
    if (const Scale scale = scale_of(group); scale.is_usable()) {
      for (int c = 0; c < kChannels; ++c) codes[c] = static_cast<u8>(scale.code(row[c]));
    }
    u8* first = window.start(pass.codes, token);
    const i64 stride = pass.codes.stride_bytes[3];
    for (int c = 0, count = window.width; c < count; ++c) first[c * stride] = codes[c];
  });
}

void decode_int8(const ConversionPass& pass, const Window& window) {
  for (int token = window.first_token; token < window.end_token; ++token) {
    Row row = window.read(pass.input, token);
    const float step = pass.step_of(window, token);
    for (float& value : row) value *= step;
    window.write(pass.output, token, row);
  }
}

void normalize(const ConversionPass& pass, const Window& window) {
  const Row mean = window.channels(pass.mean, 0), scales = window.channels(pass.scales, 1);
  for (int token = window.first_token; token < window.end_token; ++token) {
    Row row = window.read(pass.input, token);
    with_floating(pass.input.dtype, [&](auto dtype) {
      const auto round = [&](float x) { return rounded_to(dtype, x); };
      for (int c = 0; c < kChannels; ++c) row[c] = normalized(row[c], mean[c], scales[c], round);
    });
    window.write(pass.output, token, row);
  }
}

/// The longest run takes two windows.
void pack_parcel(const ParcelPass& pass, const Window& tile) {
  static_assert(ParcelPass::kLongestRun == 2 * kChannels);
  for (QuantizerTile at = tile; at.first_channel < pass.tiles.dim;
       at.first_channel += ParcelPass::kLongestRun) {
    QuantizerTile next = at;
    next.first_channel = smaller(at.first_channel + kChannels, pass.tiles.dim);
    const std::array windows{Window(pass.tiles, at), Window(pass.tiles, next)};
    const std::array means{windows[0].channels(pass.mean, 0), windows[1].channels(pass.mean, 0)};
    const int width = windows[0].width + windows[1].width, run = pass.run_channels;
    for (int token = tile.first_token; token < tile.end_token; ++token) {
      std::array<float, ParcelPass::kLongestRun> values;
      for (const int half : {0, 1}) {
        const Row row = windows[half].read(pass.numbers, token);
        for (int c = 0; c < kChannels; ++c) values[half * kChannels + c] = row[c] - means[half][c];
      }
      u8* codes = windows[0].start(pass.codes, token);
      for (int first = 0; first < width; first += run) {
        const int end = smaller(first + run, width);
        u32 reach = 0;
        for (int c = first; c < end; ++c) reach = larger(reach, bits_of(magnitude_of(values[c])));
        const ParcelScale scale(float_from_bits(reach));
        for (int c = first; c < end; ++c) codes[c] = static_cast<u8>(scale.code(values[c]));
        encode(DType::bfloat16,
               pass.scale_at(tile, token, (windows[0].first_channel + first) / run), scale.step());
      }
    }
  }
}

void unpack_parcel(const ParcelPass& pass, const Window& tile) {
  for (QuantizerTile at = tile; at.first_channel < pass.tiles.dim; at.first_channel += kChannels) {
    const Window window(pass.tiles, at);
    const Row mean = window.channels(pass.mean, 0);
    for (int token = tile.first_token; token < tile.end_token; ++token) {
      Row row = window.read(pass.codes, token);
      for (int first = 0; first < window.width; first += pass.run_channels) {
        const int run = (at.first_channel + first) / pass.run_channels;
        const float step = decode(DType::bfloat16, pass.scale_at(tile, token, run));
        for (int c = first; c < smaller(first + pass.run_channels, kChannels); ++c)
          row[c] = ParcelScale::number(row[c], step, mean[c], pass.numbers.dtype);
      }
      window.write(pass.numbers, token, row);
    }
  }
}

void summarize_span(const SpanPass& pass, const Window& window) {
  using Statistics = std::array<ChannelStatistics, kChannels>;
  Statistics nothing;
  nothing.fill(ChannelStatistics::of_nothing());
  Statistics span = nothing;
  for (int lane = 0; lane < ChannelStatistics::kLanes; ++lane) {
    Statistics part = nothing;
    for (int token = window.first_token + lane; token < window.end_token;
         token += ChannelStatistics::kLanes) {
      const Row row = window.read(pass.input, token);
      for (int c = 0; c < window.width; ++c) part[c].include(ChannelStatistics::of(row[c]));
    }
    for (int c = 0; c < window.width; ++c) span[c].include(part[c]);
  }
  std::copy_n(span.begin(), window.width,
              &pass.at(window.batch, window.head, window.first_token, window.first_channel));
}

void encode_fp8(const Fp8Pass& pass, const Window& window) {
  constexpr int kRun = Fp8Pass::kRunTokens;
  const int end = smaller(window.first_token + Fp8Pass::kTileTokens, pass.padded_tokens);
  for (int first = window.first_token; first < end; first += kRun) {
    std::array<Row, kRun> rows;
    for (int i = 0; i < kRun; ++i) {
      const int token = first + operand_key(i);
      rows[i] = token < window.end_token ? window.read(pass.input, token) : Row{};
    }
    for (int c = 0; c < window.width; ++c) {
      const Fp8Channel channel = pass.channel_of(window, window.first_channel + c);
      u8* codes = pass.codes.at(window.batch, window.head, window.first_channel + c, first);
      for (int i = 0; i < kRun; ++i)
        codes[i] = encode_float8<DType::float8_e4m3fn>(channel.scaled(rows[i][c]));
    }
  }
}

}  // namespace

void run_quantizer(const Int8Pass& pass, int threads) {
  run_tiles(pass.triton ? encode_int8<true> : encode_int8<false>, pass, threads);
}

void run_quantizer(const ConversionPass& pass, int threads) {
  run_tiles(pass.input.dtype == DType::int8 ? decode_int8 : normalize, pass, threads);
}

void run_quantizer(const ParcelPass& pass, int threads) {
  run_tiles(pass.packs ? pack_parcel : unpack_parcel, pass, threads);
}

void run_quantizer(const StatisticsPasses& passes, int threads) {
  const ChannelPass& channels = passes.channels;
  run_tiles(summarize_span, channels.source, threads);
  parallel_for(usable_threads(threads), ceil_div<i64>(channels.count, kChannels),
               [&](i64 item, int) {
                 const i64 end = smaller(channels.count, (item + 1) * kChannels);
                 for (i64 index = item * kChannels; index < end; ++index) channels.finish(index);
               });
  run_tiles(encode_fp8, passes.fp8, threads);
}

}  // namespace foveal::cpu
