#pragma once

#include "cuda/device/ptx/sync.cuh"
#include "cuda/device/tiled/config.hpp"

namespace foveal::cuda {

/// Lets the consumers through a stretch of code one at a time, in a fixed order. Left alone they
/// tend to stay in step, all at their softmax while the tensor cores idle. Every consumer must take
/// the same number of turns.
template <ForwardConfig Config>
class Turns {
 public:
  FOVEAL_DEVICE explicit Turns(int consumer) : consumer_(consumer) {
    if (consumer == Config.consumers - 1) pass_on();
  }

  FOVEAL_DEVICE void await() const {
    if constexpr (kEnabled) ptx::sync_threads(kFirstBarrier + consumer_, kThreads);
  }

  FOVEAL_DEVICE void pass_on() const {
    const int next = consumer_ == Config.consumers - 1 ? 0 : consumer_ + 1;
    if constexpr (kEnabled) ptx::signal_threads(kFirstBarrier + next, kThreads);
  }

 private:
  /// On an H100 turns gain 16-bit values 10% to 25%, and cost FP8 values 8%.
  static constexpr bool kEnabled = !Config.fp8_values;
  static constexpr int kFirstBarrier =
      1 + Config.consumers;  // After the block's, and each consumer's.
  static constexpr int kThreads = 2 * kWarpgroupThreads;

  int consumer_;
};

}  // namespace foveal::cuda
