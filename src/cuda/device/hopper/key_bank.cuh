// Keeps dK and dV short in the accumulators of FP8 products.
#pragma once

#include "cuda/device/leading_bits.cuh"
#include "cuda/device/quantize.cuh"
#include "cuda/device/tiled/backward/params.hpp"

namespace foveal::cuda {

/// An object belongs to one consumer thread. It does nothing where the sums are of 16-bit products.
template <BackwardConfig Config>
class KeyBank {
 public:
  using Shared = Vector<u32, 4>[larger(Config.bank_bytes() / 16, 1)];

  FOVEAL_DEVICE explicit KeyBank(Shared& shared) : shared_(shared) {}

  template <int Keys, int Values>
  FOVEAL_DEVICE void end_tile(float (&key_sums)[Keys], float (&value_sums)[Values]) {
    if (!Config.fp8_sums || ++tiles_ % kStretchTiles != 0) return;
    if (tiles_ > kStretchTiles) withdraw(key_sums, value_sums);
    for_each_slot(key_sums, value_sums, [](Vector<u32, 4>& slot, float* sums) {
      slot = {take_leading_bits(sums), take_leading_bits(sums + 2), take_leading_bits(sums + 4),
              take_leading_bits(sums + 6)};
    });
  }

  template <int Keys, int Values>
  FOVEAL_DEVICE void withdraw(float (&key_sums)[Keys], float (&value_sums)[Values]) const {
    if (!Config.fp8_sums || tiles_ < kStretchTiles) return;
    for_each_slot(key_sums, value_sums, [](const Vector<u32, 4>& slot, float* sums) {
      const Channels<DType::bfloat16, 8> banked{slot};
      FOVEAL_UNROLL
      for (int i = 0; i < 8; ++i) sums[i] += banked[i];
    });
  }

 private:
  /// Terms of one sign lose under 3% over so many queries.
  static constexpr u32 kStretchTiles = 1024 / Config.tile_queries();

  template <int Keys, int Values, class Use>
  FOVEAL_DEVICE void for_each_slot(float (&key_sums)[Keys], float (&value_sums)[Values],
                                   Use use) const {
    Vector<u32, 4>* slots = shared_ + thread_index();
    FOVEAL_UNROLL
    for (int i = 0; i < Keys + Values; i += 8)
      use(slots[i / 8 * kBackwardConsumerThreads], i < Keys ? key_sums + i : value_sums + i - Keys);
  }

  Shared& shared_;
  u32 tiles_ = 0;
};

}  // namespace foveal::cuda
