// How a thread of a plain quantiser reads and writes its run of channels.
#pragma once

#include "cuda/device/quantize.cuh"
#include "cuda/device/quantizers/config.hpp"

namespace foveal::cuda {

using FloatRun = Vector<float, kRunChannels>;

/// A run's place in a tile. Channels past the head dim read as 0, and are not written.
struct Run {
  QuantizerTile tile;
  int first_channel;
  int width;  ///< May be above kRunChannels, or not positive.

  FOVEAL_DEVICE Run(const QuantizerTiles& tiles, const QuantizerTile& of, int index)
      : tile(of),
        first_channel(of.first_channel + index * kRunChannels),
        width(tiles.dim - first_channel) {}

  FOVEAL_DEVICE u8* start(const ElementView& view, int token) const {
    return view.at(tile.batch, tile.head, token, first_channel);
  }

  FOVEAL_DEVICE FloatRun channels(const ElementView& view, float if_absent) const {
    FloatRun values;
    FOVEAL_UNROLL
    for (int c = 0; c < kRunChannels; ++c)
      values[c] = c < width ? of_channel(view, tile, first_channel + c, if_absent) : if_absent;
    return values;
  }
};

struct Int8Run {
  Vector<u32, kRunChannels / 4> words;

  template <class Scale>
  static FOVEAL_DEVICE Int8Run of(const FloatRun& values, const Scale& scale) {
    const auto code = [&](int c) { return scale.code(values[c]); };
    Int8Run codes;
    FOVEAL_UNROLL
    for (int c = 0; c < kRunChannels; c += 4)
      codes.words[c / 4] = pack_low_bytes(code(c), code(c + 1), code(c + 2), code(c + 3));
    return codes;
  }

  FOVEAL_DEVICE float operator[](int c) const { return (signed char)(words[c / 4] >> c % 4 * 8); }
};

/// Every `step` tokens of a run, from `first_token` on. Tokens that do not exist read as 0.
template <DType Type>
class Column {
 public:
  using Token = Select<Type == kAnyLayout, FloatRun,
                       Select<Type == DType::int8, Int8Run, Channels<Type, kRunChannels>>>;

  FOVEAL_DEVICE Column(const ElementView& view, const Run& run, int tokens, int first_token,
                       int step)
      : view_(view),
        start_(run.start(view, first_token)),
        step_bytes_(step * view.stride_bytes[2]),
        width_(run.width),
        left_(run.width > 0 ? tokens - first_token : 0),
        step_(step) {}

  FOVEAL_DEVICE bool has(int index) const { return index * step_ < left_; }

  FOVEAL_DEVICE Token read(int index) const {
    Token token{};
    if (!has(index)) return token;
    if constexpr (Type != kAnyLayout) {
      token = load<Token>(at(index));
    } else if (view_.dtype == DType::float32) {
      token = gather<DType::float32>(index);
    } else if (view_.dtype == DType::bfloat16) {
      token = gather<DType::bfloat16>(index);
    } else {
      token =
          view_.dtype == DType::int8 ? gather<DType::int8>(index) : gather<DType::float16>(index);
    }
    return token;
  }

  FOVEAL_DEVICE void write(int index, const FloatRun& values) const {
    if (!has(index)) return;
    if constexpr (Type != kAnyLayout) {
      Token token;
      FOVEAL_UNROLL
      for (int c = 0; c < kRunChannels; c += 2)
        token.pairs[c / 2] = ptx::pack_pair<Type>(values[c], values[c + 1]);
      store(at(index), token);
    } else {
      FOVEAL_UNROLL
      for (int c = 0; c < kRunChannels; ++c) {
        if (c < width_) encode(view_.dtype, at(index, c), values[c]);
      }
    }
  }

  FOVEAL_DEVICE void write(int index, const Int8Run& codes) const {
    if (!has(index)) return;
    if constexpr (Type != kAnyLayout) {
      store(at(index), codes);
    } else {
      FOVEAL_UNROLL
      for (int c = 0; c < kRunChannels; ++c) {
        if (c < width_) *at(index, c) = u8(codes.words[c / 4] >> c % 4 * 8);
      }
    }
  }

  /// A function that rounds to the tensor's type.
  FOVEAL_DEVICE auto rounding() const {
    return [dtype = view_.dtype](float x) {
      if constexpr (Type == kAnyLayout) {
        return rounded_to(dtype, x);
      } else {
        return ptx::unpack_pair<Type>(ptx::pack_pair<Type>(x, 0), 0);
      }
    };
  }

 private:
  template <DType Stored>
  FOVEAL_DEVICE FloatRun gather(int index) const {
    FloatRun values{};
    FOVEAL_UNROLL
    for (int c = 0; c < kRunChannels; ++c) {
      if (c >= width_) continue;
      values[c] = Stored == DType::int8 ? load<signed char>(at(index, c))
                                        : load_number<Stored>(at(index, c));
    }
    return values;
  }

  FOVEAL_DEVICE u8* at(int index, int channel = 0) const {
    return start_ + index * step_bytes_ + channel * view_.stride_bytes[3];
  }

  const ElementView& view_;
  u8* start_;
  i64 step_bytes_;
  int width_, left_, step_;
};

}  // namespace foveal::cuda
