// Lets one header serve the host compiler, nvcc and NVRTC, which has no standard library.
#pragma once

#ifdef __CUDACC__
#define FOVEAL_INLINE __host__ __device__ __forceinline__
#else
// Forced, because the CPU kernels include these headers under several instruction sets: the linker
// could otherwise hand an out-of-line AVX-512 copy to a caller on any processor.
#if defined(_MSC_VER)
#define FOVEAL_INLINE __forceinline
#else
#define FOVEAL_INLINE inline __attribute__((always_inline))
#endif
#endif

namespace foveal {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

inline constexpr float kLog2E = 1.44269504088896340736F;
inline constexpr float kLn2 = 0.69314718055994530942F;

template <class T>
FOVEAL_INLINE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FOVEAL_INLINE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

template <class T>
FOVEAL_INLINE constexpr int clamped(T value, int low, int high) {
  return int(larger(T(low), smaller(value, T(high))));
}

template <class T>
FOVEAL_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
FOVEAL_INLINE constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

}  // namespace foveal
