// The two products for a few query rows, with channels in the lanes. K and V are then used as dense
// rows, and need no packing.
#pragma once

#include "cpu/tiled/dense.hpp"

namespace foveal::cpu::FOVEAL_ISA {

/// The tokens that one call of either product takes.
inline constexpr int kRunKeys = 16;

/// Calls use(kRows, first row) on groups that cover the rows of a strip, and maybe spare ones.
template <class Use>
FOVEAL_INLINE void for_each_row_group(int rows, Use use) {
  for (int row = 0; row < rows; row += 4) {
    if (rows - row == 1) {
      use.template operator()<1>(row);
    } else {
      use.template operator()<4>(row);
    }
  }
}

/// Fills the lanes of a strip of kRunKeys scores, one for each of the dense queries.
template <int kRows>
FOVEAL_NOINLINE void score_rows(const float* queries, const float* keys, int width, float* scores) {
  constexpr int kKeys = kLanes / kRows;
  for (int first = 0; first < kRunKeys; first += kKeys) {
    Floats sums[kLanes];
    FOVEAL_UNROLL
    for (Floats& sum : sums) sum = zeros();
    for (int d = 0; d < width; d += kLanes) {
      FOVEAL_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        sums[i] = multiply_add(load(keys + (first + i / kRows) * width + d),
                               load(queries + i % kRows * width + d), sums[i]);
      }
    }
    transpose(sums);
    FOVEAL_UNROLL
    for (int half = kLanes / 2; half > 0; half /= 2) {
      FOVEAL_UNROLL
      for (int i = 0; i < half; ++i) sums[i] = sums[i] + sums[i + half];
    }
    float totals[kLanes];
    store(totals, sums[0]);
    FOVEAL_UNROLL
    for (int key = 0; key < kKeys; ++key)
      std::memcpy(scores + (first + key) * kLanes, totals + key * kRows, kRows * sizeof(float));
  }
}

template <int kRows, int kVectors>
FOVEAL_INLINE void add_channels(const float* weights, const float* values, int width,
                                float* outputs) {
  Floats sums[kRows][kVectors]{};
  for (int key = 0; key < kRunKeys; ++key) {
    FOVEAL_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats weight = splat(weights[key * kLanes + row]);
      FOVEAL_UNROLL
      for (int i = 0; i < kVectors; ++i)
        sums[row][i] = multiply_add(weight, load(values + key * width, i), sums[row][i]);
    }
  }
  FOVEAL_UNROLL
  for (int row = 0; row < kRows; ++row) {
    FOVEAL_UNROLL
    for (int i = 0; i < kVectors; ++i)
      store(outputs + row * width, i, load(outputs + row * width, i) + sums[row][i]);
  }
}

/// Adds kRunKeys dense values to the dense outputs, by the lanes of a strip of weights.
template <int kRows>
FOVEAL_NOINLINE void add_values(const float* weights, const float* values, int width,
                                float* outputs) {
  constexpr int kVectors = smaller(8, larger(8, kLanes) / kRows);
  int d = 0;
  for (; d + kVectors * kLanes <= width; d += kVectors * kLanes)
    add_channels<kRows, kVectors>(weights, values + d, width, outputs + d);
  for (; d < width; d += kLanes) add_channels<kRows, 1>(weights, values + d, width, outputs + d);
}

}  // namespace foveal::cpu::FOVEAL_ISA
