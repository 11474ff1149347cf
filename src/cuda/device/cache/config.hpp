// What is compiled into a kernel about the way in which K and V are stored.
#pragma once

#include "common/stored_tokens.hpp"

namespace foveal::cuda {

/// Of K or V.
struct StoredFormat {
  DType codes = DType::bfloat16;
  DType coefficients = DType::bfloat16;
  int groups = 0;       ///< Of a token's channels; 0 if there are no coefficients.
  int unit_bytes = 16;  ///< What every row starts on, and its length is a multiple of.

  /// The channels in 32 bits.
  [[nodiscard]] FOVEAL_INLINE constexpr int word_channels() const {
    if (codes == DType::int32) return kWordCodes;
    return codes == DType::float16 || codes == DType::bfloat16 ? 2 : 4;
  }
  [[nodiscard]] FOVEAL_INLINE constexpr bool is_wide() const { return word_channels() == 2; }
  [[nodiscard]] FOVEAL_INLINE constexpr int bytes_of(int channels) const {
    return 4 * channels / word_channels();
  }
};

struct CacheConfig {
  bool present = false;  ///< If not, a tiled kernel reads K and V as plain tensors.
  bool indexed = false;
  bool paged = false;
  DType table = DType::int32;
  StoredFormat keys, values;
};

}  // namespace foveal::cuda
