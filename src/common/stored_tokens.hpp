// K or V as a cache holds it: numbers, or codes with a scale and a shift for each group of
// channels.
#pragma once

#include "common/divisor.hpp"
#include "common/key_places.hpp"

namespace foveal {

/// An int32 holds this many unsigned 4-bit codes.
inline constexpr int kWordCodes = 8;

FOVEAL_INLINE constexpr int channels_per_element(DType codes) {
  return codes == DType::int32 ? kWordCodes : 1;
}

struct Coefficients {
  float scale = 1, shift = 0;
};

struct StoredTokens {
  ElementView codes;         ///< [item, head, token, element]
  ElementView coefficients;  ///< [item, head, token, 2 * groups], or absent.
  Divisor group_channels;

  [[nodiscard]] FOVEAL_INLINE Coefficients of_group(KeyPlace place, i64 head, int group) const {
    return {coefficients.number(place.item, head, place.token, 2 * group),
            coefficients.number(place.item, head, place.token, 2 * group + 1)};
  }

  [[nodiscard]] FOVEAL_INLINE float code(KeyPlace place, i64 head, int channel) const {
    const DType dtype = codes.dtype;
    const u8* element =
        codes.at(place.item, head, place.token, channel / channels_per_element(dtype));
    if (dtype == DType::int8) return *reinterpret_cast<const signed char*>(element);
    if (dtype != DType::int32) return decode(dtype, element);
    return float(*reinterpret_cast<const u32*>(element) >> 4 * (channel % kWordCodes) & 15);
  }

  [[nodiscard]] FOVEAL_INLINE float number(KeyPlace place, i64 head, int channel) const {
    const float value = code(place, head, channel);
    if (!coefficients.present) return value;
    const auto [scale, shift] = of_group(place, head, channel / group_channels);
    return value * scale + shift;
  }
};

struct StoredCache {
  KeyPlaces places;
  StoredTokens keys, values;
};

}  // namespace foveal
