// A thread's share of a tensor-core result: two rows, 8 apart, and of every 8 columns the two from
// 2 * (lane % 4). The four lanes that share the rows are a quad.
#pragma once

#include "cuda/device/base.cuh"
#include "cuda/device/operands.hpp"
#include "cuda/device/ptx/thread.cuh"

namespace foveal::cuda {

/// Which of its two rows a thread's element i belongs to.
FOVEAL_DEVICE constexpr int row_of(int i) { return i / 2 % 2; }
/// Element i's column, less first_column().
FOVEAL_DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
FOVEAL_DEVICE int first_column() { return 2 * (lane_index() % 4); }

/// Which of its columns of a tile a thread's two rows see: its word of each row's KeyBits.
using Visible = Vector<u32, 2>;
FOVEAL_DEVICE constexpr int element_at(int row, int bit) { return bit / 2 * 4 + 2 * row + bit % 2; }
FOVEAL_DEVICE constexpr int bit_at(int i) { return i / 4 * 2 + i % 2; }

/// Over each run of `Lanes` lanes.
template <int Lanes, class Combine>
FOVEAL_DEVICE float reduce_lanes(float x, Combine combine) {
  FOVEAL_UNROLL
  for (int lanes = 1; lanes < Lanes; lanes *= 2)
    x = combine(x, __shfl_xor_sync(kAllLanes, x, lanes));
  return x;
}
/// Skips NaN.
template <int Lanes>
FOVEAL_DEVICE float largest_of_lanes(float x) {
  return reduce_lanes<Lanes>(x, [](float a, float b) { return fmaxf(a, b); });
}
FOVEAL_DEVICE float quad_max(float x) { return largest_of_lanes<4>(x); }
FOVEAL_DEVICE float quad_sum(float x) {
  return reduce_lanes<4>(x, [](float a, float b) { return a + b; });
}
FOVEAL_DEVICE bool any_lane(bool condition) { return __any_sync(kAllLanes, condition); }
FOVEAL_DEVICE bool any_in_quad(bool condition) {
  return (__ballot_sync(kAllLanes, condition) >> (lane_index() & 28) & 15) != 0;
}
inline constexpr u32 kFirstLanesOfQuads = 0x11111111;
/// A bit for each quad in all four of whose lanes the condition holds.
FOVEAL_DEVICE u32 whole_quads(bool condition) {
  u32 lanes = __ballot_sync(kAllLanes, condition);
  lanes &= lanes >> 1;
  return lanes & lanes >> 2 & kFirstLanesOfQuads;
}

/// Multiplies the first `Used` elements by their row's factor.
template <int Used, int Count>
FOVEAL_DEVICE void scale_rows(float (&elements)[Count], const float (&factors)[2]) {
  FOVEAL_UNROLL
  for (int i = 0; i < Used; ++i) elements[i] *= factors[row_of(i)];
}

/// One tile of Q·K, as float or int. In units of log2, score i is raw[i] * scale[row_of(i)].
template <class Raw, int Keys = kTileKeys>
struct Scores {
  static constexpr int kCount = Keys / 2;

  Raw raw[kCount];
  float scale[2];  ///< Positive. With INT8 operands it differs between the lanes of a quad.

  /// Integers must not have been hidden yet.
  FOVEAL_DEVICE Scores<float, Keys> as_floats() const {
    Scores<float, Keys> floats{.scale = {scale[0], scale[1]}};
    FOVEAL_UNROLL
    for (int i = 0; i < kCount; ++i) floats.raw[i] = raw[i];
    return floats;
  }

  FOVEAL_DEVICE void keep(const Visible& visible) {
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      FOVEAL_UNROLL
      for (int bit = 0; bit < Keys / 4; ++bit) {
        if ((visible[row] >> bit & 1) == 0) hide(raw[element_at(row, bit)]);
      }
    }
  }

  /// The largest of this thread's raw scores in the row.
  FOVEAL_DEVICE Raw peak(int row) const {
    // Two chains, since each step waits for the one before.
    Raw left = raw[2 * row], right = raw[2 * row + 1];
    FOVEAL_UNROLL
    for (int i = 4 + 2 * row; i < kCount; i += 4) {
      Raw& chain = i / 4 % 2 == 0 ? left : right;
      chain = max(chain, max(raw[i], raw[i + 1]));
    }
    return max(left, right);
  }

  /// -inf for a hidden score. `Edge` says whether there can be any.
  template <bool Edge, int Lift = 0>
  static FOVEAL_DEVICE float to_float(int score) {
    return Edge && score == kHiddenInteger ? -infinity() : float(score - Lift);
  }
  template <bool Edge>
  static FOVEAL_DEVICE float to_float(float score) {
    return score;
  }

  static FOVEAL_DEVICE void hide(int& score) { score = kHiddenInteger; }
  static FOVEAL_DEVICE void hide(float& score) { score = -infinity(); }

 private:
  /// Far below any product of INT8 rows, yet safe to subtract one from.
  static constexpr int kHiddenInteger = -(1 << 30);
};

}  // namespace foveal::cuda
