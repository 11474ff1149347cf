// The hand-over of shared-memory stages between the producer and the consumers.
#pragma once

#include "cuda/device/hopper/config.hpp"
#include "cuda/device/ptx/sync.cuh"
#include "cuda/device/ptx/thread.cuh"

namespace foveal::cuda {

/// Every party steps through the same sequence of stages, across all its blocks of queries.
template <ForwardConfig Config>
class Cursor {
 public:
  FOVEAL_DEVICE u32 stage() const { return state_ / 2; }
  FOVEAL_DEVICE u32 lap_parity() const { return state_ % 2; }

  FOVEAL_DEVICE void advance() {
    state_ = stage() == Config.stages - 1 ? lap_parity() ^ 1 : state_ + 2;
  }

 private:
  u32 state_ = 0;  // One number, so that it stays in a uniform register.
};

/// Lives in shared memory. With `ReadByThreads`, not only the tensor cores read its stages.
template <ForwardConfig Config, bool ReadByThreads>
class Ring {
 public:
  FOVEAL_DEVICE void initialize() {
    for (int stage = 0; stage < Config.stages; ++stage) {
      ptx::barrier_init(ptx::shared_address(filled_ + stage), 1);
      ptx::barrier_init(ptx::shared_address(released_ + stage),
                        Config.consumer_threads() / (ReadByThreads ? 1 : 32));
    }
  }

  /// Producer: waits until the stage is free.
  FOVEAL_DEVICE void claim(Cursor<Config> cursor) {
    ptx::barrier_wait(ptx::shared_address(released_ + cursor.stage()), cursor.lap_parity() ^ 1);
  }

  /// The barrier on which the producer arrives, once, to hand the stage over.
  FOVEAL_DEVICE u32 filled(Cursor<Config> cursor) {
    return ptx::shared_address(filled_ + cursor.stage());
  }

  FOVEAL_DEVICE void wait(Cursor<Config> cursor) {
    ptx::barrier_wait(filled(cursor), cursor.lap_parity());
  }

  /// Every consumer warp, once per stage, and only after wait(): otherwise a warp that runs a lap
  /// ahead would arrive in place of one that is still reading.
  FOVEAL_DEVICE void release(Cursor<Config> cursor) {
    if constexpr (!ReadByThreads) __syncwarp();
    if (ReadByThreads || lane_index() == 0)
      ptx::barrier_arrive(ptx::shared_address(released_ + cursor.stage()));
  }

 private:
  u64 filled_[Config.stages];
  u64 released_[Config.stages];
};

}  // namespace foveal::cuda
