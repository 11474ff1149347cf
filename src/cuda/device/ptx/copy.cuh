// Copies into and out of shared memory.
#pragma once

#include "cuda/device/base.cuh"

namespace foveal::cuda::ptx {

/// Asks for the address's line in the L2 cache. Nothing waits for it.
FOVEAL_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Starts `Size` bytes on their way, of which those after the first `bytes` are zeros and are not
/// read. `Size` is 4, 8 or 16. Before sm_80 the thread copies them itself, and all or none.
template <int Size = 16>
FOVEAL_DEVICE void copy_chunk(u32 destination, const void* source, int bytes) {
  if constexpr (kSm < 80) {
    using Chunk = Vector<u32, Size / 4>;
    __builtin_assume(__isGlobal(source));
    store(__cvta_shared_to_generic(destination), bytes == 0 ? Chunk{} : load<Chunk>(source));
  } else if constexpr (Size == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
                 "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(destination), "l"(source),
                 "n"(Size), "r"(bytes)
                 : "memory");
  }
}

/// Waits for this thread's chunks.
FOVEAL_DEVICE void await_chunks() {
  if constexpr (kSm >= 80) asm volatile("cp.async.wait_all;" ::: "memory");
}

/// Makes a batch of this thread's chunks since the last one, even if there are none.
FOVEAL_DEVICE void close_batch() {
  if constexpr (kSm >= 80) asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits for all of this thread's batches but the latest `Pending`.
template <int Pending>
FOVEAL_DEVICE void await_batches() {
  if constexpr (kSm >= 80) asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Four matrices of 8 by 8 16-bit numbers, as fragments. Lane 8m + r names row r of matrix m.
FOVEAL_DEVICE Vector<u32, 4> load_matrices(u32 row) {
  Vector<u32, 4> pairs;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(row)
               : "memory");
  return pairs;
}

FOVEAL_DEVICE Vector<u32, 4> load_transposed_matrices(u32 row) {
  Vector<u32, 4> pairs;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(row)
               : "memory");
  return pairs;
}

FOVEAL_DEVICE void store_matrices(u32 row, const u32* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

FOVEAL_DEVICE void store_transposed_matrices(u32 row, const u32* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

// The copy engine (TMA). Each copy counts its bytes on a barrier: see barrier_expect.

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
