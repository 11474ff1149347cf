#pragma once

#include "cpu/tiled/scores.hpp"

namespace foveal::cpu::FOVEAL_ISA {

/// A block's rows times a head's keys, with the memory for both: Q·K or dO·V in the backward pass.
template <class Policy, int kPanelStrips>
class DotProducts {
 public:
  DotProducts(const Policy& policy, int keys, Arena& packed, Arena& scratch)
      : policy_(policy),
        keys_(packed.take(i64{ceil_div(keys, kLanes)} * policy_.key_strip_floats())),
        rows_(scratch.take(kMaxBlockPanels * kPanelStrips * policy_.query_strip_floats())),
        results_(scratch.take(kPanelStrips * kScoreStride)) {}

  [[nodiscard]] const Policy& policy() const { return policy_; }

  void pack_keys(const TokenLoader& tokens, KeyRange keys, Staging staging) const {
    for (int key = keys.first; key < keys.first + keys.count; key += kLanes) {
      policy_.pack_keys(tokens, key, staging, packed_key(key));
    }
  }

  /// These two leave staging.dense as it is. The first takes no scale.
  void pack_rows(int strip, Staging staging) const { policy_.pack_rows(staging, rows(strip)); }
  void pack_queries(int strip, Staging staging, Softmax& softmax) const {
    policy_.pack_queries(staging, rows(strip), softmax);
  }

  /// Each of a strip's rows times its own row of staging.dense, which is overwritten. It rounds as
  /// compute() does, so dO·O and dO·V cancel exactly where one key has all the weight.
  [[nodiscard]] Floats times_own_rows(int strip, Staging staging) const {
    policy_.pack_rows(staging, staging.dense);
    const int steps = policy_.key_strip_floats() / kLanes;
    if constexpr (OnMatrixUnit<Product>) {
      float diagonal[kLanes];
      finish_as_rows<Product>(staging.dense, steps);
      multiply<Product, 1, Start::zero, 0>({staging.dense}, {rows(strip), 0}, steps,
                                           [&](int row, int, Floats sums)
                                               FOVEAL_INLINE_LAMBDA { diagonal[row] = sums[row]; });
      return load(diagonal);
    } else {
      Floats sum = zeros();
      for (int step = 0; step < steps; ++step)
        sum = Product::step(sum, load(rows(strip), step), load(staging.dense, step));
      return sum;
    }
  }

  template <int kStrips>
  FOVEAL_NOINLINE void compute(int first_strip, int tile, int count, Prefetcher& ahead) const {
    const typename Policy::template Scorer<kStrips> score_keys(policy_, rows(first_strip), tile);
    for (int key = 0; key < count; key += Product::kRows) {
      ahead.advance();
      float* sums = results_ + key * kLanes;
      score_keys(packed_key(tile * kTileKeys + key),
                 [&](int row, int strip, Floats sum)
                     FOVEAL_INLINE_LAMBDA { store(sums + strip * kScoreStride, row, sum); });
    }
  }

  /// Of the last compute(), whose strips are counted from 0.
  [[nodiscard]] float* results(int strip) const { return results_ + strip * kScoreStride; }

 private:
  using Product = typename Policy::Product;

  [[nodiscard]] float* rows(int strip) const {
    return rows_ + strip * policy_.query_strip_floats();
  }
  [[nodiscard]] FOVEAL_INLINE float* packed_key(int key) const {
    return keys_ + i64{key / kLanes} * policy_.key_strip_floats() + key % kLanes;
  }

  Policy policy_;
  float* keys_;
  float* rows_;
  float* results_;
};

}  // namespace foveal::cpu::FOVEAL_ISA
