// From a cache's codes to 16-bit numbers: code * scale + shift in FP32, rounded once.
#pragma once

#include "cuda/device/cache/config.hpp"
#include "cuda/device/quantize.cuh"

namespace foveal::cuda {

/// With what the kernel knows as constants.
template <CacheConfig Config>
FOVEAL_DEVICE KeyPlaces known_places(KeyPlaces places) {
  places.index.present = Config.indexed;
  places.table.present = Config.paged;
  places.table.dtype = Config.table;
  return places;
}

/// The numbers of one group of one token.
template <StoredFormat Format>
class CodeMap {
 public:
  /// `coefficients` is a pair, unused if the format has none.
  FOVEAL_DEVICE explicit CodeMap(u32 coefficients)
      : scale_(Format.groups == 0 ? 1 : ptx::unpack_pair<Format.coefficients>(coefficients, 0)),
        shift_(Format.groups == 0 ? 0 : ptx::unpack_pair<Format.coefficients>(coefficients, 1)) {
    if constexpr (kOffset != 0) shift_ = fmaf(scale_, -kOffset, shift_);
  }

  FOVEAL_DEVICE float operator()(u32 word, int index) const {
    return fmaf(offset_code(word, index), scale_, shift_);
  }

 private:
  /// An integer is moved into the mantissa of a constant, since converting it takes eight times as
  /// long. Taking that constant back from the shift errs by at most 2^-9 of a step.
  static constexpr float kOffset = Format.codes == DType::int8    ? 0x1p15F + 128
                                   : Format.codes == DType::int32 ? 0x1p7F
                                                                  : 0;

  static FOVEAL_DEVICE float offset_code(u32 word, int index) {
    if constexpr (Format.codes == DType::int8) {
      return float_from_bits(__byte_perm(word ^ 0x80808080, bits_of(0x1p15F), 0x7604 | index << 4));
    } else if constexpr (Format.codes == DType::int32) {
      const u32 bytes = word >> index % 2 * 4 & 0x0F0F0F0F;
      return float_from_bits(__byte_perm(bytes, bits_of(kOffset), 0x7044 | index / 2 << 8));
    } else {
      const u32 pair = ptx::unpack_float8<Format.codes>(u16(word >> index / 2 * 16));
      return ptx::unpack_pair<DType::float16>(pair, index % 2);
    }
  }

  float scale_, shift_;
};

/// `Count` adjacent channels of a token of head dim `Dim`, as they are stored. Loading is apart
/// from use, so that many loads can be in flight.
template <StoredFormat Format, int Dim, int Count>
class StoredChannels {
 public:
  /// `first` is a multiple of `Count`, which divides `Dim`.
  FOVEAL_DEVICE void fetch(const StoredTokens& tokens, KeyPlace place, int head, int first) {
    const u8* codes = tokens.codes.at(place.item, head, place.token, 0) + Format.bytes_of(first);
    FOVEAL_UNROLL
    for (int i = 0; i < kWords / kUnitWords; ++i) units_[i] = load<Unit>(codes + sizeof(Unit) * i);
    if constexpr (Format.groups > 0) {
      const u8* all = tokens.coefficients.at(place.item, head, place.token, 0);
      FOVEAL_UNROLL
      for (int i = 0; i < kMaps; ++i)
        coefficients_[i] = load<u32>(all + 4 * (u32(first + 8 * i) / kGroupChannels));
    }
  }

  /// The eight from 8 * run on.
  template <DType Element>
  FOVEAL_DEVICE Channels<Element, 8> numbers(int run) const {
    Channels<Element, 8> channels;
    FOVEAL_UNROLL
    for (int c = 0; c < 8; c += 2) {
      const int index = (8 * run + c) / kPerWord;
      const u32 word = units_[index / kUnitWords][index % kUnitWords];
      if constexpr (Format.is_wide()) {
        channels.pairs[c / 2] = word;
      } else {
        const CodeMap<Format> map(coefficients_[run % kMaps]);
        channels.pairs[c / 2] =
            ptx::pack_pair<Element>(map(word, c % kPerWord), map(word, c % kPerWord + 1));
      }
    }
    return channels;
  }

 private:
  static constexpr int kPerWord = Format.word_channels();
  static constexpr int kWords = Count / kPerWord;
  static constexpr int kUnitWords = smaller(kWords, Format.unit_bytes / 4);
  static constexpr u32 kGroupChannels = Dim / larger(1, Format.groups);
  static constexpr int kMaps = kGroupChannels % Count == 0 ? 1 : Count / 8;
  using Unit = Vector<u32, kUnitWords>;

  Unit units_[kWords / kUnitWords];
  u32 coefficients_[kMaps] = {};
};

}  // namespace foveal::cuda
