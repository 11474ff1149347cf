// The online softmax of a strip of queries. Each query is a lane, so nothing crosses lanes.
#pragma once

#include <cmath>

#include "cpu/tiled/vectors.hpp"

namespace foveal::cpu::FOVEAL_ISA {

/// What a tile adds to a strip's softmax.
struct TileWeights {
  Floats sum;
  Floats unit;  ///< Turns the tile's product with V into a weighted sum of values.
  Floats uncentred_sum = zeros();  ///< The part of `sum` that is dropped, or on values not centred.
};

/// The output is the weighted mean of the values so far, so it is never larger than they are.
/// A tile replaces it by old * keep + product * add.
struct Blend {
  Floats keep, add;
};

/// A row's softmax once a sink has joined it.
struct SunkRow {
  float lse;
  float share;  ///< Of the weight, that is left to the keys.
  float sink_weight;
};

/// A row's finished softmax: weight = 2^((score - top) * unit_log2 + offset_log2).
struct Level {
  float top, offset_log2;
};

class Softmax {
 public:
  /// The caller's score is unit * (score + shift), with unit >= 0.
  void start_row(int row, double unit, double shift = 0) {
    unit_[row] = unit;
    shift_[row] = shift;
    // Positive and finite, so that no score, hidden or largest, meets 0 * infinity. A unit is
    // NaN only where the scores are too, and must not spoil a row whose keys are all hidden.
    unit_log2_[row] =
        static_cast<float>(smaller(larger(0x1p-80, unit * kLog2OfE), double{kLargestFloat}));
    max_[row] = -kLargestFloat;
    sum_[row] = 0;
    uncentred_sum_[row] = 0;
  }

  /// weigh(weight_of) must apply weight_of to the tile's scores, and return their TileWeights.
  template <class Fit, class Weigh>
  FOVEAL_INLINE Blend update(Floats tile_max, Weigh weigh) {
    const Floats unit_log2 = load(unit_log2_);
    const Floats old_max = load(max_);
    const Floats new_max = max(tile_max, old_max);
    // Subtracting first keeps the exponent exact near the maximum, however large that is.
    const TileWeights tile = weigh([=](Floats score) FOVEAL_INLINE_LAMBDA {
      return exp2<Fit>((score - new_max) * unit_log2);
    });
    const Floats decay = exp2<FineExp2>((old_max - new_max) * unit_log2);
    const Floats old_sum = load(sum_) * decay;
    const Floats new_sum = old_sum + tile.sum;
    store(max_, new_max);
    store(sum_, new_sum);
    store(uncentred_sum_, load(uncentred_sum_) * decay + tile.uncentred_sum);
    // The sum is 0 until a key is seen, and at least 1 from then on.
    const Floats divisor = max(splat(0.5F), new_sum);
    return {old_sum / divisor, tile.unit / divisor};
  }

  /// Takes in the same rows over other keys. The Blend is for the other's weighted mean.
  FOVEAL_INLINE Blend join(const Softmax& other) {
    return update<FineExp2>(load(other.max_), [&](auto weight_of) FOVEAL_INLINE_LAMBDA {
      const Floats sum = load(other.sum_) * weight_of(load(other.max_));
      return TileWeights{sum, sum};
    });
  }

  [[nodiscard]] double unit(int row) const { return unit_[row]; }
  [[nodiscard]] double shift(int row) const { return shift_[row]; }
  [[nodiscard]] bool saw_no_key(int row) const { return sum_[row] == 0; }

  [[nodiscard]] float centred_share(int row) const {
    return saw_no_key(row) ? 0 : (sum_[row] - uncentred_sum_[row]) / sum_[row];
  }

  [[nodiscard]] SunkRow with_sink(int row, float sink) const {
    if (saw_no_key(row)) return {sink, sink <= kInfinity ? 0 : sink, 1};  // Keeps NaN.
    const double top = larger(top_score(row), double{sink});
    const double keys = sum_[row] * std::exp(top_score(row) - top);
    const double own = std::exp(sink - top), all = keys + own;
    return {static_cast<float>(top + std::log(all)), static_cast<float>(keys / all),
            static_cast<float>(own / all)};
  }

  [[nodiscard]] float lse(int row) const {
    if (saw_no_key(row)) return -kInfinity;
    return static_cast<float>(top_score(row) + std::log(double{sum_[row]}));
  }

  /// The largest weight.
  [[nodiscard]] float peak(int row) const { return saw_no_key(row) ? 0 : 1 / sum_[row]; }

  [[nodiscard]] FOVEAL_INLINE Floats unit_log2() const { return load(unit_log2_); }

  /// Of a row that is only started, from its finite log-sum-exp.
  [[nodiscard]] Level level_at(int row, float lse) const {
    const double level = lse - unit_[row] * shift_[row];
    const auto top = static_cast<float>(level / larger(1.0, unit_[row]));
    return {top, static_cast<float>((top * unit_[row] - level) * kLog2OfE)};
  }

  /// Of a row that has met all its keys. A sink of -inf is none.
  [[nodiscard]] Level level(int row, float sink) const {
    if (saw_no_key(row)) return {0, -kInfinity};
    const double share = sink == -kInfinity ? 1 : with_sink(row, sink).share;
    return {max_[row], static_cast<float>(std::log2(share / sum_[row]))};
  }

 private:
  static constexpr double kLog2OfE = 1.4426950408889634;

  [[nodiscard]] double top_score(int row) const { return unit_[row] * (max_[row] + shift_[row]); }

  float max_[kLanes];
  float sum_[kLanes];
  float uncentred_sum_[kLanes];
  float unit_log2_[kLanes];
  double unit_[kLanes];
  double shift_[kLanes];
};

}  // namespace foveal::cpu::FOVEAL_ISA
