// Barriers, fences and register hand-over. Shared memory is named by its 32-bit address.
#pragma once

#include "cuda/device/base.cuh"

namespace foveal::cuda::ptx {

FOVEAL_DEVICE u32 shared_address(const void* pointer) {
  return u32(__cvta_generic_to_shared(pointer));
}

FOVEAL_DEVICE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

FOVEAL_DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/// One lane arrives, once all have come here. Needs sm_90.
FOVEAL_DEVICE void barrier_arrive_as_warp(u32 barrier) {
  asm volatile(
      "{ .reg .pred chosen; elect.sync _|chosen, 0xFFFFFFFF;\n"
      "@chosen mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(barrier)
      : "memory");
}

/// Arrives, and holds the barrier until copies have delivered `bytes` as well.
FOVEAL_DEVICE void barrier_expect(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

/// Waits for the end of the phase with this parity. On a new barrier, parity 1 has ended.
FOVEAL_DEVICE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

/// Like __syncthreads, which owns id 0, for some of the block's threads.
FOVEAL_DEVICE void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// Counts towards a sync_threads() of other threads, without waiting.
FOVEAL_DEVICE void signal_threads(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// Shows this thread's shared-memory writes to the tensor cores and the copy engine.
FOVEAL_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Waits until the earlier launches of a LaunchQueue have ended and their writes are visible.
FOVEAL_DEVICE void await_earlier_launches() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// The same, first letting the next launch take whatever room this one leaves.
FOVEAL_DEVICE void take_place_in_queue() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  await_earlier_launches();
}

template <int Registers>
FOVEAL_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
FOVEAL_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace foveal::cuda::ptx
