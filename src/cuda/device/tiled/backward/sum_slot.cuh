#pragma once

#include "cuda/device/ptx/global.cuh"
#include "cuda/device/tiled/backward/params.hpp"
#include "cuda/device/tiled/rows.cuh"

namespace foveal::cuda {

/// A tile of dQ without its scale, in the workspace: [run][consumer thread][16 bytes of its
/// fragment], or 4 bytes where atomics take no more. Short sums are float16, each row times a power
/// of two that keeps it within range.
template <BackwardConfig Config>
struct SumSlot {
  const SlotArrays& slots;
  i64 number;

  FOVEAL_DEVICE void clear() const {
    FOVEAL_UNROLL
    for (int run = 0; run < kRuns; ++run) *at(run, thread_index()) = {};
  }

  /// No partial sum of the row may exceed `bound`. Sums down to 2^-27 of it keep all their bits.
  FOVEAL_DEVICE void set_bound(int row, float bound) const {
    const u32 exponent = max(bits_of(bound) >> 23 & 0xFF, 14U);
    *factor_of(row) = float_from_bits((2 * 127 + 13 - exponent) << 23);
  }

  /// Of a thread's two rows.
  FOVEAL_DEVICE Vector<float, 2> factors(u32 thread) const {
    if constexpr (!Config.short_sums) return {1, 1};
    const int first = (thread / 32 * 16 + thread % 32 / 4) % Config.tile_queries();
    return {*factor_of(first), *factor_of(first + 8)};
  }

  /// Calls add_all(). In a deterministic call, `turn` tiles of keys do so before. The whole warp
  /// calls this, and always adds the same part of a slot.
  template <class AddAll>
  FOVEAL_DEVICE void in_turn(u32 turn, bool wanted, AddAll add_all) const {
    u32* turns = slots.turns + number * (kBackwardConsumerThreads / 32) + thread_index() / 32;
    if constexpr (Config.deterministic) ptx::await_value(turns, turn, wanted);
    add_all();
    if constexpr (Config.deterministic) {
      __syncwarp();
      ptx::publish(turns, turn + 1, wanted && lane_index() == 0);
    }
  }

  /// To that part of a thread's fragment which starts at element `first`.
  template <int Count>
  FOVEAL_DEVICE void add(u32 thread, u32 first, const float (&sums)[Count],
                         Vector<float, 2> factors, bool wanted) const {
    Run* runs = at(first / kRunSums, thread);
    FOVEAL_UNROLL
    for (int i = 0; i < Count; i += kRunSums)
      add_run(runs + i / kRunSums * kBackwardConsumerThreads, sums, i, factors, wanted);
  }

  FOVEAL_DEVICE void read(float (&sums)[32], float scale) const {
    const Vector<float, 2> row_factors = factors(thread_index());
    const float inverses[2] = {1 / row_factors[0], 1 / row_factors[1]};
    FOVEAL_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const Run part = *at(run, thread_index());
      FOVEAL_UNROLL
      for (int i = 0; i < kRunSums; ++i)
        sums[kRunSums * run + i] = part[i] * inverses[row_of(kRunSums * run + i)] * scale;
    }
  }

 private:
  static constexpr int kRunWords = kSm >= 90 ? 4 : 1;
  using Run =
      Select<Config.short_sums, Channels<DType::float16, 2 * kRunWords>, Vector<float, kRunWords>>;
  static constexpr int kRuns = Config.sum_bytes() / kBackwardConsumerThreads / sizeof(Run);
  static constexpr int kRunSums = 32 / kRuns;

  static FOVEAL_DEVICE void add_run(Run* run, const float* sums, int first,
                                    Vector<float, 2> factors, bool wanted) {
    sums += first;
    if constexpr (Config.short_sums) {
      u32 pairs[kRunWords];
      FOVEAL_UNROLL
      for (int i = 0; i < kRunSums; i += 2) {
        const float factor = factors[row_of(first + i)];
        pairs[i / 2] = ptx::pack_pair<DType::float16>(sums[i] * factor, sums[i + 1] * factor);
      }
      if constexpr (kRunWords == 4) {
        ptx::add_pairs_to(run, pairs, wanted);
      } else if (wanted) {
        ptx::add_pair_to(run, pairs[0]);
      }
    } else if constexpr (kRunWords == 4) {
      ptx::add_to(run, sums, wanted);
    } else if (wanted) {
      ptx::add_to(run, sums[0]);
    }
  }

  FOVEAL_DEVICE Run* at(u32 run, u32 thread) const {
    return reinterpret_cast<Run*>(slots.query_sums + number * Config.sum_bytes()) + thread +
           run * kBackwardConsumerThreads;
  }

  FOVEAL_DEVICE float* factor_of(int row) const {
    return slots.sum_factors + number * Config.tile_queries() + row;
  }
};

}  // namespace foveal::cuda
