// The policies for P·V. Each packs tiles of V, turns scores into packed weights, and multiplies.
#pragma once

#include "cpu/tiled/multiply.hpp"
#include "cpu/tiled/softmax.hpp"
#include "cpu/tiled/statistics.hpp"

namespace foveal::cpu::FOVEAL_ISA {

/// A packed tile of V: its scales, its marks, then a strip of steps along the keys for each kLanes
/// channels.
template <class Product>
class ValueTile {
 public:
  ValueTile(int dim, int keys)
      : width_(padded(dim)),
        keys_(round_up(keys, kLanes)),
        // An odd stride spreads the strips over the cache's sets while they are written.
        strip_floats_((padded_steps<Product>(keys_ / Product::kGroup) | 1) * kLanes) {}

  [[nodiscard]] int width() const { return width_; }
  [[nodiscard]] int strip_floats() const { return strip_floats_; }
  [[nodiscard]] int floats() const { return header_floats() + width_ / kLanes * strip_floats_; }

  /// Where the marks lie: one for each key, 1 if it is not centred. The float before them is their
  /// sum.
  [[nodiscard]] FOVEAL_INLINE int marks() const { return keys_ + kLanes; }

  /// Where a channel's first word lies.
  [[nodiscard]] FOVEAL_INLINE int offset(int channel) const {
    return header_floats() + channel / kLanes * strip_floats_ + channel % kLanes;
  }

  /// Stores word_of(terms, key) for the kLanes keys from `first_key` on, which `dense` holds.
  template <class WordOf>
  FOVEAL_INLINE void fill(float* tile, int first_key, const float* dense, WordOf word_of) const {
    for (int key = 0; key < kLanes; key += Product::kGroup) {
      for (int d = 0; d < width_; d += kLanes) {
        Floats terms[Product::kGroup];
        FOVEAL_UNROLL
        for (int i = 0; i < Product::kGroup; ++i) terms[i] = load(dense + (key + i) * width_ + d);
        store(tile + offset(d), (first_key + key) / Product::kGroup, word_of(terms, key));
      }
    }
  }

  /// Readies a tile of `count` keys to be multiplied as Rows.
  FOVEAL_INLINE void finish(float* tile, int count) const {
    for (int d = 0; d < width_; d += kLanes)
      finish_as_rows<Product>(tile + offset(d), round_up(count, kLanes) / Product::kGroup);
  }

 private:
  [[nodiscard]] FOVEAL_INLINE int header_floats() const { return marks() + keys_; }

  int width_, keys_, strip_floats_;
};

/// V as it is, and weights in the same format: FP32 or BF16.
template <class ProductType>
class FloatValues {
 public:
  using Product = ProductType;
  using Exp2 = FineExp2;
  static constexpr int kRunSteps = 0;

  FloatValues(int dim, int keys) : layout_(dim, smaller(kTileKeys, keys)) {}
  FloatValues(const Call& call, int keys, Arena& /*head*/) : FloatValues(call.value_dim, keys) {}

  [[nodiscard]] const ValueTile<Product>& layout() const { return layout_; }

  /// A tile of extreme values is scaled by a power of two, which rounds nothing, so that its sums
  /// neither overflow nor fall among the subnormals.
  void pack(const TokenLoader& values, int first, int count, float* dense, float* tile) const {
    const float peak = pack_times(1, values, first, count, dense, tile);
    if (peak > 0x1p110F) pack_times(0x1p-10F, values, first, count, dense, tile);
    if (peak < 0x1p-80F && peak > 0) pack_times(0x1p40F, values, first, count, dense, tile);
    layout_.finish(tile, count);
  }

  /// What the sums of a packed tile are to be multiplied by.
  static FOVEAL_INLINE Floats unit(const float* tile) { return splat(tile[0]); }

  /// Replaces a strip of `count` scores by the packed weights that dropout keeps.
  template <class WeightOf, class Kept>
  FOVEAL_INLINE TileWeights weigh(const float* tile, float* scores, int count, WeightOf weight_of,
                                  Kept kept) const {
    Floats sums[4]{zeros(), zeros(), zeros(), zeros()};
    for (int first = 0; first < count; first += 4) {
      FOVEAL_UNROLL
      for (int key = 0; key < 4; key += Product::kGroup) {
        Floats terms[Product::kGroup];
        FOVEAL_UNROLL
        for (int i = 0; i < Product::kGroup; ++i) {
          terms[i] = weight_of(load(scores, first + key + i));
          sums[key + i] = sums[key + i] + terms[i];
          terms[i] = kept(first + key + i, terms[i]);
        }
        store(scores, (first + key) / Product::kGroup, Product::pack(terms));
      }
    }
    return {(sums[0] + sums[1]) + (sums[2] + sums[3]), unit(tile)};
  }

  /// Turns dense rows of weighted means into the caller's units.
  void restore(float* /*dense*/, int /*count*/, const Softmax& /*softmax*/) const {}

 private:
  /// Returns the tile's largest magnitude.
  float pack_times(float factor, const TokenLoader& values, int first, int count, float* dense,
                   float* tile) const {
    Floats peak = zeros();
    for (int key = 0; key < count; key += kLanes) {
      values.read(first + key, kLanes, dense);
      layout_.fill(tile, key, dense, [&](auto& terms, int) FOVEAL_INLINE_LAMBDA {
        for (Floats& term : terms) {
          peak = max(abs(term), peak);
          term = term * splat(factor);
        }
        return Product::pack(terms);
      });
    }
    tile[0] = 1 / factor;
    return largest_lane(peak);
  }

  ValueTile<Product> layout_;
};

struct Int8Codes {
  using Product = Int8Product;
  using Exp2 = CoarseExp2;
  static constexpr float kZero = 128;
  /// With split sums, 2 * 255 * 63 < 2^15 keeps vpmaddubsw from saturating.
  static constexpr float kMaxValue = Product::kSplitSums ? 63 : 127;
  static constexpr float kMaxWeight = 255;
};

struct Int16Codes {
  using Product = Int16Product;
  using Exp2 = FineExp2;
  static constexpr float kZero = 32768;
  static constexpr float kMaxValue = 8191;
  static constexpr float kMaxWeight = 32767;
};

/// Centred V in signed codes with a scale for each key. That scale moves into the key's weights,
/// which become unsigned codes with a scale for each query and tile. So a sink, whose weight is
/// huge and whose value is tiny, neither loses its value nor rounds the other weights to zero.
template <class Codes>
class IntegerValues {
 public:
  using Product = typename Codes::Product;
  using Exp2 = typename Codes::Exp2;
  static constexpr int kRunSteps = 16;
  static constexpr float kZeroCode = kRounder + Codes::kZero;

  IntegerValues(const Call& call, int keys, Arena& head)
      : layout_(call.value_dim, smaller(kTileKeys, keys)),
        statistics_(head, call.value_dim, keys) {}

  [[nodiscard]] const ValueTile<Product>& layout() const { return layout_; }
  [[nodiscard]] const ChannelStatistics& statistics() const { return statistics_; }

  /// Readies dense[kLanes][width] for rounded(), and fills gains[kLanes].
  static TokenFigures normalise(const ChannelStatistics& statistics, float* dense, float* gains) {
    const int width = statistics.width();
    float marks[kLanes];
    statistics.normalise_values(dense, marks);
    Floats peaks[kLanes];
    for (Floats& peak : peaks) peak = zeros();
    for (int d = 0; d < width; d += kLanes) {
      FOVEAL_UNROLL
      for (int i = 0; i < kLanes; ++i) peaks[i] = max(abs(load(dense + i * width + d)), peaks[i]);
    }
    transpose(peaks);
    for (int i = 1; i < kLanes; ++i) peaks[0] = max(peaks[0], peaks[i]);
    store(gains, splat(Codes::kMaxValue) / max(splat(kNegligible), peaks[0]));
    return {peaks[0] * splat(1 / Codes::kMaxValue), load(marks)};
  }

  /// kZeroCode + the code.
  static FOVEAL_INLINE Floats rounded(Floats x, float gain) {
    // min() turns NaN into a code in range. The channel's mean carries it to the output.
    return min(multiply_add(x, splat(gain), splat(kZeroCode)), splat(kZeroCode + Codes::kMaxValue));
  }

  void pack(const TokenLoader& values, int first, int count, float* dense, float* tile) const {
    float* marks = tile + layout_.marks();
    marks[-1] = 0;
    for (int key = 0; key < count; key += kLanes) {
      float gains[kLanes];
      const auto [step, uncentred] = read(values, first + key, dense, gains);
      store(tile + key, step);
      store(marks + key, uncentred);
      for (int i = key; i < smaller(count, key + kLanes); ++i) marks[-1] += marks[i];
      layout_.fill(tile, key, dense, [&](auto& terms, int row) FOVEAL_INLINE_LAMBDA {
        FOVEAL_UNROLL
        for (int i = 0; i < Product::kGroup; ++i) terms[i] = rounded(terms[i], gains[row + i]);
        return pack_signed<Product>(terms);
      });
    }
    layout_.finish(tile, count);
  }

  template <class WeightOf, class Kept>
  FOVEAL_INLINE TileWeights weigh(const float* tile, float* scores, int count, WeightOf weight_of,
                                  Kept kept) const {
    Floats uncentred_sum = zeros();
    const float* marks = tile + layout_.marks();
    for (int key = 0; marks[-1] != 0 && key < count; ++key) {
      if (marks[key] != 0) uncentred_sum = uncentred_sum + kept(key, weight_of(load(scores, key)));
    }

    Floats sum = zeros();
    Floats peak = zeros();
    Floats heaviest = zeros();
    for (int run = 0; run < count; run += kRunKeys) {
      Floats loads[2]{zeros(), zeros()};
      for (int first = run; first < smaller(count, run + kRunKeys); first += 4) {
        Floats weights[4];
        Floats scaled[4];
        Floats dropped[4];
        FOVEAL_UNROLL
        for (int i = 0; i < 4; ++i) {
          weights[i] = weight_of(load(scores, first + i));
          const Floats weight = kept(first + i, weights[i]);
          dropped[i] = weights[i] - weight;
          scaled[i] = weight * splat(tile[first + i]);
          store(scores, first + i, scaled[i]);
        }
        sum = sum + ((weights[0] + weights[1]) + (weights[2] + weights[3]));
        if constexpr (Kept::kDrops) {
          uncentred_sum = uncentred_sum + ((dropped[0] + dropped[1]) + (dropped[2] + dropped[3]));
        }
        peak = max(peak, max(max(scaled[0], scaled[1]), max(scaled[2], scaled[3])));
        loads[0] = loads[0] + (scaled[0] + scaled[1]);
        loads[1] = loads[1] + (scaled[2] + scaled[3]);
      }
      heaviest = max(heaviest, Product::kSplitSums ? max(loads[0], loads[1]) : loads[0] + loads[1]);
    }

    Floats step = max(peak, splat(kNegligible / Codes::kMaxValue)) * splat(1 / Codes::kMaxWeight);
    if constexpr (kCanOverflow) step = max(step, heaviest * splat(1 / kMaxLoad));
    const Floats gain = splat(1) / step;
    for (int word = 0; word < count / Product::kGroup; ++word) {
      Floats terms[Product::kGroup];
      FOVEAL_UNROLL
      for (int i = 0; i < Product::kGroup; ++i) {
        terms[i] = multiply_add(load(scores, word * Product::kGroup + i), gain, splat(kRounder));
      }
      store(scores, word, Product::pack(terms));
    }
    return {sum, step, uncentred_sum};
  }

  void restore(float* dense, int count, const Softmax& softmax) const {
    for (int i = 0; i < count; ++i) {
      const Floats half_share = splat(0.5F * softmax.centred_share(i));
      for (int d = 0; d < layout_.width(); d += kLanes) {
        float* x = dense + i * layout_.width() + d;
        const Floats half_mean = load(statistics_.mean() + d) * half_share;
        store(x, multiply_add(load(x), load(statistics_.magnitude() + d), half_mean) * splat(2));
      }
    }
  }

 private:
  /// Keeps reciprocals finite, and products normal. Normalised values are typically near 1.
  static constexpr float kNegligible = 0x1p-70F;

  // The weight codes that meet in one sum (its load) may add up to kMaxLoad before rounding, which
  // adds at most a half to each. Half a split sum takes every other pair of keys in a run.
  static constexpr int kRunKeys = Product::kSplitSums ? kRunSteps * Product::kGroup : kTileKeys;
  static constexpr float kSumKeys = Product::kSplitSums ? kRunKeys / 2 : kRunKeys;
  static constexpr float kMaxLoad =
      0.999F * (Product::kSplitSums ? 0x1p15F : 0x1p31F) / Codes::kMaxValue - kSumKeys / 2;
  static constexpr bool kCanOverflow = kSumKeys * Codes::kMaxWeight > kMaxLoad;

  /// As normalise(). Staged values are codes already.
  TokenFigures read(const TokenLoader& values, int first, float* dense, float* gains) const {
    if (values.staged()) {
      store(gains, splat(1));
      return values.read_codes(first, /*narrow=*/false, dense);
    }
    values.read(first, kLanes, dense);
    return normalise(statistics_, dense, gains);
  }

  ValueTile<Product> layout_;
  ChannelStatistics statistics_;
};

}  // namespace foveal::cpu::FOVEAL_ISA
