// The hand-over of shared-memory stages between the producer and the consumers.
#pragma once

#include "cuda/device/hopper/params.hpp"
#include "cuda/device/ptx/sync.cuh"
#include "cuda/device/ptx/thread.cuh"

namespace foveal::cuda {

/// Every party steps through the same sequence of stages, across all its blocks of queries.
template <int Stages>
class RingCursor {
 public:
  FOVEAL_DEVICE u32 stage() const { return state_ / 2; }
  FOVEAL_DEVICE u32 lap_parity() const { return state_ % 2; }

  FOVEAL_DEVICE void advance() { state_ = stage() == Stages - 1 ? lap_parity() ^ 1 : state_ + 2; }

 private:
  u32 state_ = 0;  // One number, so that it stays in a uniform register.
};

/// Lives in shared memory.
template <int Stages>
class Ring {
 public:
  using Cursor = RingCursor<Stages>;

  FOVEAL_DEVICE void initialize() {
    for (int stage = 0; stage < Stages; ++stage) {
      ptx::barrier_init(ptx::shared_address(filled_ + stage), 1);
      ptx::barrier_init(ptx::shared_address(released_ + stage),
                        kConsumers * kWarpgroupThreads / 32);
    }
  }

  /// Producer: waits until the stage is free, and returns the barrier for copies of `bytes`.
  FOVEAL_DEVICE u32 claim(Cursor cursor, int bytes) {
    ptx::barrier_wait(ptx::shared_address(released_ + cursor.stage()), cursor.lap_parity() ^ 1);
    const u32 barrier = ptx::shared_address(filled_ + cursor.stage());
    ptx::barrier_expect(barrier, bytes);
    return barrier;
  }

  FOVEAL_DEVICE void wait(Cursor cursor) {
    ptx::barrier_wait(ptx::shared_address(filled_ + cursor.stage()), cursor.lap_parity());
  }

  /// Every consumer warp, once per stage, and only after wait(): otherwise a warp that runs a lap
  /// ahead would arrive in place of one that is still reading.
  FOVEAL_DEVICE void release(Cursor cursor) {
    __syncwarp();
    if (lane_index() == 0) ptx::barrier_arrive(ptx::shared_address(released_ + cursor.stage()));
  }

 private:
  u64 filled_[Stages];
  u64 released_[Stages];
};

}  // namespace foveal::cuda
