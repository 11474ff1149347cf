// The policies for Q·K. Each packs strips of keys and of queries, and multiplies them.
#pragma once

#include <cmath>

#include "cpu/tiled/multiply.hpp"
#include "cpu/tiled/quantise.hpp"
#include "cpu/tiled/softmax.hpp"
#include "cpu/tiled/statistics.hpp"

namespace foveal::cpu::FOVEAL_ISA {

/// Scratch for kLanes tokens, as dense rows and as a strip.
struct Staging {
  float* dense;
  float* strip;
};

/// Q and K as they are, in FP32 or BF16.
template <class ProductType>
class FloatScores {
 public:
  using Product = ProductType;

  FloatScores(const Call& call, Arena& /*head*/)
      : call_(call), steps_(ceil_div(call.dim, Product::kGroup)) {}

  [[nodiscard]] int query_strip_floats() const { return steps_ * kLanes; }
  [[nodiscard]] int key_strip_floats() const { return steps_ * kLanes; }

  /// The tokens are in staging.dense.
  void pack_keys(Staging staging, float* packed) const { pack(staging, 1, packed); }

  void pack_queries(Staging staging, float* packed, Softmax& softmax) const {
    // Q takes the scale's sign and a power of two, which round nothing: all of a small scale, so
    // that no sum overflows before its score does, and half of a large one.
    int exponent = 0;
    std::frexp(call_.scale, &exponent);
    exponent = exponent > 0 ? (exponent - 1) / 2 : larger(exponent - 1, -126);
    const double factor = call_.scale == 0 ? 0 : std::ldexp(call_.scale < 0 ? -1.0 : 1.0, exponent);
    pack(staging, static_cast<float>(factor), packed);
    const double unit = factor == 0 ? 1 : call_.scale / factor;
    for (int row = 0; row < kLanes; ++row) softmax.start_row(row, unit, 0);
  }

  /// Calls use(row, strip, scores) for Product::kRows keys, from lane `keys` of a packed strip on.
  template <int kStrips, class Use>
  FOVEAL_INLINE void multiply_keys(const float* keys, const float* queries, Use use) const {
    multiply<Product, kStrips, Start::zero, 0>({keys}, {queries, query_strip_floats()}, steps_,
                                               use);
  }

 private:
  void pack(Staging staging, float factor, float* packed) const {
    rows_to_strip(staging.dense, padded(call_.dim), staging.strip);
    for (int step = 0; step < steps_; ++step) {
      Floats terms[Product::kGroup];
      for (int i = 0; i < Product::kGroup; ++i) {
        terms[i] = load(staging.strip, step * Product::kGroup + i) * splat(factor);
      }
      store(packed, step, Product::pack(terms));
    }
  }

  const Call& call_;
  int steps_;
};

/// Q and centred K, rotated, in 8-bit codes. The instructions want one operand unsigned, so Q's
/// codes are raised by 128, and each sum starts from -128 times the sum of the key's codes.
///
/// A strip of keys is [steps] codes, [runs] starts and one vector of scales.
class Int8Scores {
 public:
  using Product = Int8Product;

  Int8Scores(const Call& call, Arena& head)
      : call_(call),
        width_(padded(call.dim)),
        steps_(width_ / Product::kGroup),
        run_steps_(Product::kSplitSums ? kScoreRunSteps : steps_),
        runs_(ceil_div(steps_, run_steps_)),
        statistics_(head, call.dim, call.mask.keys) {}

  [[nodiscard]] const ChannelStatistics& statistics() const { return statistics_; }
  [[nodiscard]] int query_strip_floats() const { return steps_ * kLanes; }
  [[nodiscard]] int key_strip_floats() const { return (steps_ + runs_ + 1) * kLanes; }

  void pack_keys(Staging staging, float* packed) const {
    statistics_.normalise(staging.dense, kLanes);
    rows_to_strip(staging.dense, width_, staging.strip);
    const TokenScale scale = quantise<Product, Operand::key>(staging.strip, width_, 1, packed);
    store(packed, steps_ + runs_, scale.magnitude * scale.step);

    Floats zero_codes[Product::kGroup];
    for (Floats& code : zero_codes) code = splat(kRounder + kInt8Zero);
    const Floats zero_query = Product::pack(zero_codes);
    for (int run = 0; run < runs_; ++run) {
      Product::Sum sum = Product::as_sum(zeros());
      for (int step = run * run_steps_; step < smaller(steps_, (run + 1) * run_steps_); ++step) {
        sum = Product::step(sum, zero_query, load(packed, step));
      }
      store(packed, steps_ + run, Product::negated(sum));
    }
  }

  void pack_queries(Staging staging, float* packed, Softmax& softmax) const {
    rows_to_strip(staging.dense, width_, staging.strip);
    double mean_score[kLanes]{};  // What centring K took from every score of the row.
    for (int d = 0; call_.lse != nullptr && d < call_.dim; ++d) {
      const double mean = statistics_.mean()[d];
      for (int row = 0; row < kLanes; ++row) {
        mean_score[row] += mean * staging.strip[d * kLanes + row];
      }
    }
    const float sign = call_.scale < 0 ? -1 : 1;
    const TokenScale scale = quantise<Product, Operand::query>(staging.strip, width_, sign, packed);
    float magnitude[kLanes];
    float step[kLanes];
    store(magnitude, scale.magnitude);
    store(step, scale.step);
    const double unit =
        sign * call_.scale * 2 * statistics_.magnitude()[0] / rotation_block(width_);
    for (int row = 0; row < kLanes; ++row) {
      softmax.start_row(row, unit * magnitude[row] * step[row], call_.scale * mean_score[row]);
    }
  }

  template <int kStrips, class Use>
  FOVEAL_INLINE void multiply_keys(const float* keys, const float* queries, Use use) const {
    const float* starts = keys + steps_ * kLanes;
    const float* scales = starts + runs_ * kLanes;
    multiply<Product, kStrips, Start::given, kScoreRunSteps>(
        {keys, starts}, {queries, query_strip_floats()}, steps_,
        [&](int row, int strip, Floats sum)
            FOVEAL_INLINE_LAMBDA { use(row, strip, sum * splat(scales[row])); });
  }

 private:
  const Call& call_;
  int width_, steps_, run_steps_, runs_;
  ChannelStatistics statistics_;
};

}  // namespace foveal::cpu::FOVEAL_ISA
