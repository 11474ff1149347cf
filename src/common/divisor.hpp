#pragma once

#include "common/portability.hpp"

namespace foveal {

/// Divides by a multiplication prepared on the host. A GPU takes some 20 instructions otherwise.
class Divisor {
 public:
  Divisor() = default;

  /// `value` is positive.
  FOVEAL_INLINE constexpr explicit Divisor(int value) : value_(value) {
    while ((u64(1) << shift_) < u64(value)) ++shift_;
    multiplier_ = u32((((u64(1) << shift_) - value) << 32) / value + 1);
  }

  [[nodiscard]] FOVEAL_INLINE constexpr int value() const { return value_; }

  /// `number` is not negative.
  friend FOVEAL_INLINE constexpr int operator/(int number, Divisor divisor) {
    const auto high = u32(u64(u32(number)) * divisor.multiplier_ >> 32);
    return int((high + u32(number)) >> divisor.shift_);
  }
  friend FOVEAL_INLINE constexpr int operator%(int number, Divisor divisor) {
    return number - number / divisor * divisor.value_;
  }

 private:
  int value_ = 1;
  u32 multiplier_ = 1;
  u32 shift_ = 0;
};

}  // namespace foveal
