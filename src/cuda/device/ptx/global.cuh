// Sums and signals between blocks, in global memory. `wanted` is a predicate, not a branch, which
// the assembler would not let products in flight cross.
#pragma once

#include "cuda/device/base.cuh"

namespace foveal::cuda::ptx {

FOVEAL_DEVICE void add_to(void* address, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address), "f"(value));
}

/// A pair of float16. Subnormals are kept.
FOVEAL_DEVICE void add_pair_to(void* address, u32 pair) {
  asm volatile("red.global.add.noftz.f16x2 [%0], %1;" ::"l"(address), "r"(pair));
}

// These two need sm_90.

FOVEAL_DEVICE void add_to(Vector<float, 4>* address, const float* values, bool wanted) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0;\n"
      "@p red.global.add.v4.f32 [%0], {%1, %2, %3, %4}; }" ::"l"(address),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(int(wanted))
      : "memory");
}

/// Four pairs.
FOVEAL_DEVICE void add_pairs_to(void* address, const u32* pairs, bool wanted) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0;\n"
      "@p red.global.add.noftz.v4.f16x2 [%0], {%1, %2, %3, %4}; }" ::"l"(address),
      "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]), "r"(int(wanted))
      : "memory");
}

/// Waits until another block has published the value, and then sees its earlier writes.
FOVEAL_DEVICE void await_value(const u32* address, u32 value, bool wanted) {
  asm volatile(
      "{ .reg .pred p; .reg .b32 seen; setp.ne.b32 p, %2, 0;\n"
      "again: mov.b32 seen, %1; @p ld.acquire.gpu.global.b32 seen, [%0];\n"
      "setp.ne.b32 p, seen, %1; @p bra again; }" ::"l"(address),
      "r"(value), "r"(int(wanted))
      : "memory");
}

FOVEAL_DEVICE void publish(u32* address, u32 value, bool wanted) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.release.gpu.global.b32 [%0], %1; }" ::"l"(
          address),
      "r"(value), "r"(int(wanted))
      : "memory");
}

}  // namespace foveal::cuda::ptx
