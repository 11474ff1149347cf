#pragma once

#include "common/elements.hpp"

#define FOVEAL_DEVICE __device__ __forceinline__
/// Every loop over registers needs this: an index known only at run time moves them to memory.
#define FOVEAL_UNROLL _Pragma("unroll")

namespace foveal::cuda {

/// The GPU that this is compiled for. nvcc also reads the source once for the host.
#ifdef __CUDA_ARCH__
inline constexpr int kSm = __CUDA_ARCH__ / 10;
#else
inline constexpr int kSm = 90;
#endif

inline constexpr u32 kAllLanes = 0xFFFFFFFF;
inline constexpr float kFloatMax = 0x1.FFFFFEp127F;
inline constexpr float kSmallestNormal = 0x1p-126F;

/// A value that a generic lambda can use at compile time.
template <auto Value>
struct Constant {
  static constexpr auto kValue = Value;
};
template <bool Value>
using Flag = Constant<Value>;

template <bool Condition, class IfTrue, class IfFalse>
struct Selection {
  using Type = IfTrue;
};
template <class IfTrue, class IfFalse>
struct Selection<false, IfTrue, IfFalse> {
  using Type = IfFalse;
};
template <bool Condition, class IfTrue, class IfFalse>
using Select = typename Selection<Condition, IfTrue, IfFalse>::Type;

template <class First, class Second>
inline constexpr bool kIsSame = false;
template <class Both>
inline constexpr bool kIsSame<Both, Both> = true;

/// Registers that move to and from memory in one access.
template <class T, int Count>
struct alignas(smaller<int>(sizeof(T) * Count, 16)) Vector {
  T items[Count];

  FOVEAL_DEVICE T& operator[](int index) { return items[index]; }
  FOVEAL_DEVICE const T& operator[](int index) const { return items[index]; }
};

/// The shared memory of which the host gives each block `Bytes`.
template <class Layout, int Bytes>
FOVEAL_DEVICE Layout& dynamic_shared() {
  static_assert(sizeof(Layout) <= Bytes);
  extern __shared__ __align__(1024) u8 shared_bytes[];
  return *reinterpret_cast<Layout*>(shared_bytes);
}

template <class T>
FOVEAL_DEVICE T load(const void* address) {
  return *static_cast<const T*>(address);
}

template <class T>
FOVEAL_DEVICE void store(void* address, const T& value) {
  *static_cast<T*>(address) = value;
}

}  // namespace foveal::cuda
