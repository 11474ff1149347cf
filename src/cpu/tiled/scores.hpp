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

/// Whether a policy needs K's statistics before it can pack.
template <class Scores>
concept Centred = requires(Scores scores) { scores.statistics(); };

/// Q and K as they are, in FP32 or BF16.
template <class ProductType>
class FloatScores {
 public:
  using Product = ProductType;

  FloatScores(int dim, double scale)
      : scale_(scale), dim_(dim), steps_(ceil_div(dim, Product::kGroup)) {}
  FloatScores(const Call& call, int /*keys*/, Arena& /*head*/)
      : FloatScores(call.dim, call.scale) {}

  [[nodiscard]] int query_strip_floats() const { return padded_steps<Product>(steps_) * kLanes; }
  [[nodiscard]] int key_strip_floats() const { return query_strip_floats(); }

  /// The kLanes keys from `first` on.
  void pack_keys(const TokenLoader& keys, int first, Staging staging, float* packed) const {
    keys.read(first, kLanes, staging.dense);
    pack_rows(staging, packed);
    finish_as_rows<Product>(packed, steps_);
  }

  /// For these two, the tokens are in staging.dense.
  void pack_rows(Staging staging, float* packed) const { pack(staging, 1, packed); }

  void pack_queries(Staging staging, float* packed, Softmax& softmax) const {
    // Q takes the scale's sign and a power of two, which round nothing: all of a small scale, so
    // that no sum overflows before its score does, and half of a large one.
    int exponent = 0;
    std::frexp(scale_, &exponent);
    exponent = exponent > 0 ? (exponent - 1) / 2 : larger(exponent - 1, -126);
    const double factor = scale_ == 0 ? 0 : std::ldexp(scale_ < 0 ? -1.0 : 1.0, exponent);
    pack(staging, static_cast<float>(factor), packed);
    const double unit = factor == 0 ? 1 : scale_ / factor;
    for (int row = 0; row < kLanes; ++row) softmax.start_row(row, unit);
  }

  /// Scores strips of queries against one tile.
  template <int kStrips>
  class Scorer {
   public:
    FOVEAL_INLINE Scorer(const FloatScores& scores, const float* queries, int /*tile*/)
        : queries_{queries, scores.query_strip_floats()}, steps_(scores.steps_) {}

    /// Calls use(row, strip, scores) for Product::kRows keys, from lane `keys` of a packed strip
    /// on.
    template <class Use>
    FOVEAL_INLINE void operator()(const float* keys, Use use) const {
      multiply<Product, kStrips, Start::zero, 0>({keys}, queries_, steps_, use);
    }

   private:
    Strips queries_;
    int steps_;
  };

 private:
  void pack(Staging staging, float factor, float* packed) const {
    rows_to_strip(staging.dense, padded(dim_), staging.strip);
    for (int step = 0; step < steps_; ++step) {
      Floats terms[Product::kGroup];
      for (int i = 0; i < Product::kGroup; ++i) {
        terms[i] = load(staging.strip, step * Product::kGroup + i) * splat(factor);
      }
      store(packed, step, Product::pack(terms));
    }
    finish_as_strip<Product>(packed, steps_);
  }

  double scale_;
  int dim_, steps_;
};

/// Q and K, rotated, in 8-bit codes. Keys are centred on their tile's mean. The score of that mean
/// less the head's is computed in FP32 from Q's codes, and added back; the score of the head's mean
/// is the softmax's shift. So the weights depend on Q's codes alone, and a staged Q gives the same.
/// Vector instructions want one operand unsigned, so Q's codes are raised by 128, and each sum
/// starts from -128 times the sum of the key's codes.
///
/// A strip of keys is [steps] codes, [runs] starts and one vector of scales. A strip of queries is
/// [steps] codes and the same as [width] floats.
template <class ProductType>
class Int8Scores {
 public:
  using Product = ProductType;

  Int8Scores(const Call& call, int keys, Arena& head)
      : call_(call),
        width_(padded(call.dim)),
        steps_(padded_steps<Product>(width_ / Product::kGroup)),
        run_steps_(Product::kSplitSums ? kScoreRunSteps : steps_),
        runs_(OnMatrixUnit<Product> ? 0 : ceil_div(steps_, run_steps_)),
        tiles_(ChannelStatistics::tiles(keys)),
        statistics_(head, call.dim, keys),
        origin_(head.take(width_)),
        centres_(head.take(i64{tiles_ + 1} * width_)) {}

  [[nodiscard]] const ChannelStatistics& statistics() const { return statistics_; }
  [[nodiscard]] int query_strip_floats() const { return (steps_ + width_) * kLanes; }
  [[nodiscard]] int key_strip_floats() const { return (steps_ + runs_ + 1) * kLanes; }

  void summarise(const TokenLoader& keys, Staging staging) const {
    statistics_.summarise_keys(keys);
    const size_t row_bytes = width_ * sizeof(float);
    for (int first = 0; first <= tiles_; first += kLanes) {
      const int count = smaller(kLanes, tiles_ + 1 - first);
      clear(staging.dense, kLanes * width_);
      for (int i = first == 0 ? 1 : 0; i < count; ++i) {
        std::memcpy(staging.dense + i * width_, statistics_.tile_mean(first + i - 1), row_bytes);
      }
      statistics_.normalise(staging.dense, statistics_.mean());
      if (first == 0) std::memcpy(origin_, staging.dense, row_bytes);
      rows_to_strip(staging.dense, width_, staging.strip);
      rotate(staging.strip, width_, splat(1), staging.strip);
      strip_to_rows(staging.strip, width_, staging.dense);
      std::memcpy(centres_ + i64{first} * width_, staging.dense, count * row_bytes);
    }
  }

  void pack_keys(const TokenLoader& keys, int first, Staging staging, float* packed) const {
    const auto [step, magnitude] = pack_key_codes(keys, first, staging, packed);
    store(packed, steps_ + runs_, magnitude * step);
    finish_as_rows<Product>(packed, width_ / Product::kGroup);  // Its zeros cancel Q's padding.

    Floats zero_codes[Product::kGroup];
    for (Floats& code : zero_codes) code = splat(kRounder + kInt8Zero);
    const Floats zero_query = Product::pack(zero_codes);
    for (int run = 0; run < runs_; ++run) {
      auto sum = Product::as_sum(zeros());
      for (int word = run * run_steps_; word < smaller(steps_, (run + 1) * run_steps_); ++word) {
        sum = Product::step(sum, zero_query, load(packed, word));
      }
      store(packed, steps_ + run, Product::negated(sum));
    }
  }

  void pack_queries(Staging staging, float* packed, Softmax& softmax) const {
    float* floats = packed + steps_ * kLanes;
    rows_to_strip(staging.dense, width_, staging.strip);
    const TokenFigures figures =
        quantise<Product, Operand::query>(staging.strip, width_, floats,
                                          query_packer(splat(sign()), packed))
            .figures;
    // At a peak of 1, so that no sum overflows.
    scale_strip(staging.strip, splat(sign()) / figures.extra);
    Floats origin;
    score_point<1>({staging.strip, 0}, origin_, &origin);
    start_rows(figures, origin * splat(growth()) / max(splat(0x1p-60F), figures.step), softmax);
  }

  void pack_staged_queries(const QueryRows& rows, Staging staging, float* packed,
                           Softmax& softmax) const {
    const TokenFigures figures = rows.read_query_codes(Product::kSplitSums, staging.dense);
    rows_to_strip(staging.dense, width_, staging.strip);
    // No stored code is NaN, but the scores of a token with such a step must be.
    const Floats factor = multiply_add(figures.step, zeros(), splat(sign()));
    use_codes<Product>(staging.strip, width_, query_packer(factor, packed));
    Floats origin;
    score_point<1>({packed + steps_ * kLanes, 0}, centres_, &origin);
    start_rows(figures, origin, softmax);
  }

  template <int kStrips>
  class Scorer {
   public:
    FOVEAL_INLINE Scorer(const Int8Scores& scores, const float* queries, int tile)
        : queries_{queries, scores.query_strip_floats()},
          steps_(scores.steps_),
          runs_(scores.runs_) {
      scores.template score_point<kStrips>({queries + steps_ * kLanes, queries_.stride},
                                           scores.centres_ + i64{tile + 1} * scores.width_,
                                           mean_scores_);
    }

    template <class Use>
    FOVEAL_INLINE void operator()(const float* keys, Use use) const {
      const float* starts = keys + steps_ * kLanes;
      const float* scales = starts + runs_ * kLanes;
      multiply<Product, kStrips, Start::given, kScoreRunSteps>(
          {keys, starts}, queries_, steps_,
          [&](int row, int strip, Floats sum) FOVEAL_INLINE_LAMBDA {
            use(row, strip, multiply_add(sum, splat(scales[row]), mean_scores_[strip]));
          });
    }

   private:
    Strips queries_;
    int steps_, runs_;
    Floats mean_scores_[kStrips];
  };

 private:
  [[nodiscard]] float growth() const { return static_cast<float>(rotation_block(width_)); }

  [[nodiscard]] float sign() const { return call_.scale < 0 ? -1 : 1; }

  FOVEAL_INLINE void scale_strip(float* strip, Floats factor) const {
    for (int d = 0, end = width_; d < end; ++d) store(strip, d, load(strip, d) * factor);
  }

  TokenFigures pack_key_codes(const TokenLoader& keys, int first, Staging staging,
                              float* packed) const {
    const auto pack = [packed](int step, auto& codes) FOVEAL_INLINE_LAMBDA {
      FOVEAL_UNROLL
      for (Floats& code : codes) code = code + splat(kRounder + kInt8Zero);
      store(packed, step, pack_signed<Product>(codes));
    };
    if (keys.staged()) {
      const TokenFigures figures = keys.read_codes(first, Product::kSplitSums, staging.dense);
      rows_to_strip(staging.dense, width_, staging.strip);
      use_codes<Product>(staging.strip, width_, pack);
      return figures;
    }
    keys.read(first, kLanes, staging.dense);
    statistics_.normalise(staging.dense, statistics_.tile_mean(first / kTileKeys));
    rows_to_strip(staging.dense, width_, staging.strip);
    return quantise<Product, Operand::key>(staging.strip, width_, staging.strip, pack).figures;
  }

  /// Writes both parts of a strip of queries, from codes times `factor`.
  [[nodiscard]] FOVEAL_INLINE auto query_packer(Floats factor, float* packed) const {
    return [=, floats = packed + steps_ * kLanes](int step, auto& codes) FOVEAL_INLINE_LAMBDA {
      FOVEAL_UNROLL
      for (int i = 0; i < Product::kGroup; ++i) {
        store(floats, step * Product::kGroup + i, codes[i] * factor);
        codes[i] = codes[i] * factor + splat(kRounder + kInt8Zero);
      }
      store(packed, step, Product::pack(codes));
    };
  }

  /// `origin` is the score of a key of zeros.
  void start_rows(const TokenFigures& figures, Floats origin, Softmax& softmax) const {
    float magnitude[kLanes];
    float step[kLanes];
    float shift[kLanes];
    store(magnitude, figures.extra);
    store(step, figures.step);
    store(shift, zeros() - origin);
    const double unit = sign() * call_.scale * 2 * statistics_.magnitude()[0] / growth();
    for (int row = 0; row < kLanes; ++row)
      softmax.start_row(row, unit * magnitude[row] * step[row], shift[row]);
  }

  /// Out of line, so that its results stay in memory and leave the registers to the product.
  template <int kStrips>
  FOVEAL_NOINLINE void score_point(Strips queries, const float* point, Floats* scores) const {
    Floats sums[kStrips][4]{};
    for (int d = 0; d < width_; d += 4) {
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i) {
        FOVEAL_UNROLL
        for (int strip = 0; strip < kStrips; ++strip) {
          const Floats query = load(queries.words + strip * queries.stride, d + i);
          sums[strip][i] = multiply_add(query, splat(point[d + i]), sums[strip][i]);
        }
      }
    }
    for (int strip = 0; strip < kStrips; ++strip) {
      scores[strip] = (sums[strip][0] + sums[strip][1]) + (sums[strip][2] + sums[strip][3]);
    }
  }

  const Call& call_;
  int width_, steps_, run_steps_, runs_, tiles_;
  ChannelStatistics statistics_;
  float* origin_;   ///< A key of zeros, normalised about the head's mean.
  float* centres_;  ///< [1 + tiles] rows: that, and then each tile's mean likewise, all rotated.
};

}  // namespace foveal::cpu::FOVEAL_ISA
