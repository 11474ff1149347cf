// The hand-over of shared-memory stages between the producer and the consumers.
#pragma once

#include "cuda/device/ptx/sync.cuh"
#include "cuda/device/ptx/thread.cuh"

namespace foveal::cuda {

/// Every party steps through the same sequence of stages, across all its blocks of queries.
template <int Stages>
class RingCursor {
 public:
  /// The last stage of the lap before the first, which a new barrier counts as ended.
  static FOVEAL_DEVICE RingCursor before_first() {
    RingCursor cursor;
    cursor.state_ = 2 * Stages - 1;
    return cursor;
  }

  FOVEAL_DEVICE u32 stage() const { return state_ / 2; }
  FOVEAL_DEVICE u32 lap_parity() const { return state_ % 2; }

  FOVEAL_DEVICE void advance() { state_ = stage() == Stages - 1 ? lap_parity() ^ 1 : state_ + 2; }
  FOVEAL_DEVICE RingCursor next() const {
    RingCursor cursor = *this;
    cursor.advance();
    return cursor;
  }

 private:
  u32 state_ = 0;  // One number, so that it stays in a uniform register.
};

/// Lives in shared memory. Where threads read a stage, and not only the tensor cores, each releases
/// it. Otherwise, `ByWarps`, one lane of each warp does.
template <int Stages, int ConsumerThreads, bool ByWarps = false>
class Ring {
 public:
  FOVEAL_DEVICE void initialize() {
    for (int stage = 0; stage < Stages; ++stage) {
      ptx::barrier_init(ptx::shared_address(filled_ + stage), 1);
      ptx::barrier_init(ptx::shared_address(released_ + stage),
                        ConsumerThreads / (ByWarps ? 32 : 1));
    }
  }

  /// Producer: waits until the stage is free.
  FOVEAL_DEVICE void claim(RingCursor<Stages> cursor) {
    ptx::barrier_wait(released(cursor), cursor.lap_parity() ^ 1);
  }

  /// The barrier on which the producer arrives, once, to hand the stage over.
  FOVEAL_DEVICE u32 filled(RingCursor<Stages> cursor) {
    return ptx::shared_address(filled_ + cursor.stage());
  }

  FOVEAL_DEVICE void wait(RingCursor<Stages> cursor) {
    ptx::barrier_wait(filled(cursor), cursor.lap_parity());
  }

  /// Every consumer warp, once per stage, and only after wait(): otherwise a warp that runs a lap
  /// ahead would arrive in place of one that is still reading.
  FOVEAL_DEVICE void release(RingCursor<Stages> cursor) {
    if constexpr (ByWarps) {
      ptx::barrier_arrive_as_warp(released(cursor));
    } else {
      ptx::barrier_arrive(released(cursor));
    }
  }

 private:
  /// Counted from the end. The assembler would otherwise keep filled()'s offset for it, through a
  /// whole tile, in a register that the consumers lack.
  FOVEAL_DEVICE u32 released(RingCursor<Stages> cursor) {
    return ptx::shared_address(released_ + (Stages - 1 - cursor.stage()));
  }

  u64 filled_[Stages];
  u64 released_[Stages];
};

}  // namespace foveal::cuda
