// The copy engine (TMA). Each copy counts its bytes on a barrier: see barrier_expect.
#pragma once

#include "cuda/device/base.cuh"

namespace foveal::cuda::ptx {

/// Asks for the address's line in the L2 cache. Nothing waits for it.
FOVEAL_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

FOVEAL_DEVICE void copy_bytes(u32 destination, const void* source, int bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(destination), "l"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

/// Copies the map's box from these coordinates, innermost first. What lies outside reads as zero.
FOVEAL_DEVICE void copy_box(u32 destination, const void* map, int x, int y, int z, int w,
                            u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];"
      :
      : "r"(destination), "l"(map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(barrier)
      : "memory");
}

}  // namespace foveal::cuda::ptx
