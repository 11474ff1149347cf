// Brings in one instruction set's vector layer, and builds on it.
//
// This folder is compiled once per instruction set, each time into its own namespace. It may call
// C library functions and forced-inline ones, but no other inline function or template from
// outside: the linker keeps one copy of those, perhaps the one with the widest instructions.
#pragma once

#include <cstddef>
#include <cstdint>

#include FOVEAL_SIMD_HEADER

#include "common/portability.hpp"

#if defined(__GNUC__)
#define FOVEAL_UNROLL _Pragma("GCC unroll 16")
#define FOVEAL_INLINE_LAMBDA __attribute__((always_inline))
#define FOVEAL_NOINLINE __attribute__((noinline))
#else
#define FOVEAL_UNROLL
#define FOVEAL_INLINE_LAMBDA
#define FOVEAL_NOINLINE
#endif

namespace foveal::cpu::FOVEAL_ISA {

inline constexpr float kLargestFloat = 0x1.FFFFFEp127F;
inline constexpr float kSmallestNormal = 0x1p-126F;
inline constexpr auto kInfinity = __builtin_huge_valf();

/// Adding this to a small positive number rounds it to an integer, held in the low bits.
inline constexpr float kRounder = 0x1p23F;

/// Keys between two updates of the softmax.
inline constexpr int kTileKeys = 128;

/// A strip is an array of vectors, each with one word from each of kLanes tokens or channels.
FOVEAL_INLINE Floats load(const float* strip, int index) { return load(strip + index * kLanes); }
FOVEAL_INLINE void store(float* strip, int index, Floats x) { store(strip + index * kLanes, x); }

FOVEAL_INLINE Floats zeros() { return splat(0); }

/// Into the range where a magnitude and its reciprocal are both normal. Keeps NaN.
FOVEAL_INLINE Floats invertible(Floats magnitude) {
  return min(splat(0x1p126F), max(splat(kSmallestNormal), magnitude));
}

/// Minimax fits to 2^f on [0, 1], with their largest relative errors. At both ends they are as
/// exact as a float, so that equal scores give a right log-sum-exp.
struct CoarseExp2 {  // 1.0e-4
  static constexpr int kDegree = 3;
  static constexpr float kTerms[]{1, 0.695424318F, 0.226307631F, 0.0782680511F};
};
struct FineExp2 {  // 8.2e-8
  static constexpr int kDegree = 5;
  static constexpr float kTerms[]{
      1, 0.693151312F, 0.240164444F, 0.055799935F, 0.00901699972F, 0.00186714452F};
};

/// 2^x for x <= 0. Results below 2^-100 become 0, since products of them would be subnormal, which
/// many processors compute a hundred times more slowly.
template <class Fit>
FOVEAL_INLINE Floats exp2(Floats x) {
  return exp2_from(x, -100, [](Floats fraction) FOVEAL_INLINE_LAMBDA {
    Floats result = splat(Fit::kTerms[Fit::kDegree]);
    FOVEAL_UNROLL
    for (int i = Fit::kDegree - 1; i >= 0; --i) {
      result = multiply_add(result, fraction, splat(Fit::kTerms[i]));
    }
    return result;
  });
}

inline constexpr int kLineBytes = 64;

/// Into the second-level cache.
FOVEAL_INLINE void prefetch([[maybe_unused]] const void* address) {
#if defined(__GNUC__)
  __builtin_prefetch(address, 0, 2);
#endif
}

/// Prefetches a range of memory, a little at a time.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const float* first, int floats, int calls)
      : first_(first), floats_(floats), share_(ceil_div(floats, calls)) {}

  FOVEAL_INLINE void advance() {
    constexpr int kLineFloats = kLineBytes / sizeof(float);
    for (const int end = smaller(floats_, done_ + share_); done_ < end; done_ += kLineFloats) {
      prefetch(first_ + done_);
    }
  }

 private:
  const float* first_ = nullptr;
  int floats_ = 0;
  int share_ = 0;
  int done_ = 0;
};

/// Divides memory among arrays that start on cache lines. Given null, it only measures them.
class Arena {
 public:
  explicit Arena(std::byte* memory) : memory_(memory) {}

  template <class T = float>
  T* take(i64 count) {
    T* array = memory_ == nullptr ? nullptr : reinterpret_cast<T*>(memory_ + used_bytes_);
    used_bytes_ += round_up(static_cast<size_t>(count) * sizeof(T), size_t{kLineBytes});
    return array;
  }

  [[nodiscard]] size_t used_bytes() const { return used_bytes_; }

 private:
  std::byte* memory_;
  size_t used_bytes_ = 0;
};

}  // namespace foveal::cpu::FOVEAL_ISA
