#pragma once

#include "cuda/device/base.cuh"

namespace foveal::cuda {

/// threadIdx.x, read anew at each use. Otherwise the compiler computes every address that follows
/// from it once, before all loops, and spills them.
FOVEAL_DEVICE u32 thread_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

/// blockIdx.x, likewise.
FOVEAL_DEVICE u32 block_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(index));
  return index;
}

FOVEAL_DEVICE u32 lane_index() { return thread_index() % 32; }

/// For a value on which the warp agrees. Tells the compiler so, which frees a register per thread.
FOVEAL_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

/// 1, though neither the compiler nor the assembler can know.
FOVEAL_DEVICE int opaque_one() { return blockDim.y; }

namespace ptx {

/// The assembler moves no instruction across this. It is for code whose freely ordered form would
/// need more registers than there are. The signal itself goes to a profiler, if any.
FOVEAL_DEVICE void keep_order() { asm volatile("pmevent 0;" ::: "memory"); }

/// Makes the compiler work out anew what follows from a value, rather than keep it in registers.
FOVEAL_DEVICE void forget_uses(u32& value) { asm volatile("" : "+r"(value)); }

FOVEAL_DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
FOVEAL_DEVICE void pin(int& x) { asm volatile("" : "+r"(x)::"memory"); }
FOVEAL_DEVICE void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }

/// Keeps the compiler from working a global address out again at each use.
FOVEAL_DEVICE void pin_global(u8*& address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
}

/// Keeps the compiler from moving any use of these registers across this point.
template <class T, int Count>
FOVEAL_DEVICE void pin(T (&registers)[Count]) {
  FOVEAL_UNROLL
  for (int i = 0; i < Count; ++i) pin(registers[i]);  // A range loop may fail to be unrolled.
}

/// Of the whole warp.
FOVEAL_DEVICE u32 warp_max(u32 x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, x);
#else
  FOVEAL_UNROLL
  for (int lanes = 1; lanes < 32; lanes *= 2) x = max(x, __shfl_xor_sync(kAllLanes, x, lanes));
  return x;
#endif
}

}  // namespace ptx
}  // namespace foveal::cuda
