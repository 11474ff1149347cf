// The hook between Q·K and softmax: bias, additive mask, soft-capping and ALiBi.
#pragma once

#include "cuda/device/hopper/rows.cuh"

namespace foveal::cuda {

/// A thread's share of one tile of an added tensor, read straight from global memory.
template <TermConfig Term>
class TermTile {
 public:
  template <ForwardConfig Config>
  FOVEAL_DEVICE TermTile(const ForwardParams& params, const ElementView& tensor,
                         Divisor block_queries, Divisor block_keys, Rows<Config> rows, int tile)
      : tensor_(tensor),
        block_keys_(block_keys),
        first_key_(rows.job.first_key() + tile * kTileKeys + first_column()),
        keys_(params.keys) {
    const Divisor heads = params.query.heads;
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const int query = min(rows.query(row), params.queries - 1);
      rows_[row] = tensor.at(rows.head() / heads, rows.head() % heads, query / block_queries, 0);
    }
  }

  /// Element i of the fragment and the next. Past the tensor's end they mean nothing.
  FOVEAL_DEVICE Vector<float, 2> pair(int i) const {
    const u8* row = rows_[row_of(i)];
    if constexpr (Term.layout == TermLayout::scattered) {
      const auto element = [&](int key) {
        return number(row + min(key, keys_ - 1) / block_keys_ * tensor_.stride_bytes[3]);
      };
      return {element(first_key_ + column_of(i)), element(first_key_ + column_of(i) + 1)};
    } else {
      const u8* address = row + i64(first_key_) * kBytes + column_of(i) * kBytes;
      const bool inside = column_of(i) < keys_ - first_key_;
      if constexpr (kBytes == 4) {
        return inside ? load<Vector<float, 2>>(address) : Vector<float, 2>{};
      } else {
        const Channels<Term.dtype, 2> two{inside ? load<u32>(address) : 0};
        return {two[0], two[1]};
      }
    }
  }

  /// Starts the tile after this one towards the L2 cache.
  FOVEAL_DEVICE void prefetch_next() const {
    if constexpr (Term.layout == TermLayout::paired) {
      const int lane = lane_index();
      const u8* row = lane % 2 == 0 ? rows_[0] : rows_[1];
      FOVEAL_UNROLL
      for (int line = 0; line < kBytes; line += 2) {
        const int key = first_key_ + kTileKeys + (line + lane / 2 % 2) * (kTileKeys / kBytes);
        if (key < keys_) ptx::prefetch(row + i64(key) * kBytes);
      }
    }
  }

 private:
  static constexpr int kBytes = bytes_of(Term.dtype);

  static FOVEAL_DEVICE float number(const u8* address) {
    if constexpr (kBytes == 4) {
      return load<float>(address);
    } else {
      return ptx::unpack_pair<Term.dtype>(load<u16>(address), 0);
    }
  }

  const ElementView& tensor_;
  Divisor block_keys_;
  int first_key_, keys_;
  const u8* rows_[2];
};

/// An object belongs to one consumer thread and one block of queries.
template <ForwardConfig Config>
class Terms {
 public:
  /// `shifts` are what the products lack, in natural units.
  FOVEAL_DEVICE Terms(const ForwardParams& params, Rows<Config> rows, Vector<float, 2> shifts)
      : params_(params), rows_(rows), shifts_(shifts) {
    if constexpr (Config.alibi)
      slope_log2_ = kLog2E * rows.of_head(params, params.terms.alibi_slopes, 0);
  }

  /// Without terms the products stay as they are. With them they become floats in units of log2,
  /// and `visible` loses the keys that an early bias hides.
  template <class Raw>
  FOVEAL_DEVICE auto apply(const Scores<Raw>& products, int tile, bool with_mask,
                           Visible& visible) const {
    if constexpr (!Config.with_terms()) {
      return products;
    } else {
      Scores<float> scores{.scale = {1, 1}};
      FOVEAL_UNROLL
      for (int i = 0; i < scores.kCount; ++i) {
        const float product = products.raw[i], scale = products.scale[row_of(i)];
        // Unlike the softmax, a cap notices a shift.
        scores.raw[i] = Config.softcap && Config.int8_scores
                            ? fmaf(product, scale, shifts_[row_of(i)] * kLog2E)
                            : __fmul_rn(product, scale);
      }
      if constexpr (Config.early_bias) add_early_bias(scores, bias(tile), visible);
      if constexpr (Config.softcap) cap(scores);
      if constexpr (Config.bias.present() && !Config.early_bias) add(scores, bias(tile));
      if constexpr (Config.mask.present()) {
        const ScoreTerms& terms = params_.terms;
        if (with_mask) {
          add(scores, TermTile<Config.mask>(params_, terms.mask, terms.mask_block_queries,
                                            terms.mask_block_keys, rows_, tile));
        }
      }
      if constexpr (Config.alibi) add_distances(scores, tile);
      return scores;
    }
  }

 private:
  FOVEAL_DEVICE TermTile<Config.bias> bias(int tile) const {
    return {params_, params_.terms.bias, Divisor(), Divisor(), rows_, tile};
  }

  /// Rounding towards zero cannot overflow, so a type's most negative value stays finite.
  template <class Tile>
  static FOVEAL_DEVICE void add(Scores<float>& scores, const Tile& terms) {
    terms.prefetch_next();
    FOVEAL_UNROLL
    for (int i = 0; i < scores.kCount; i += 2) {
      const Vector<float, 2> pair = terms.pair(i);
      scores.raw[i] = __fmaf_rz(pair[0], kLog2E, scores.raw[i]);
      scores.raw[i + 1] = __fmaf_rz(pair[1], kLog2E, scores.raw[i + 1]);
    }
  }

  /// -inf hides its key whatever the scale's sign, and whatever the cap would make of it.
  FOVEAL_DEVICE void add_early_bias(Scores<float>& scores, const TermTile<Config.bias>& terms,
                                    Visible& visible) const {
    terms.prefetch_next();
    const float scale = params_.scale.sign * params_.scale.log2;
    FOVEAL_UNROLL
    for (int i = 0; i < scores.kCount; i += 2) {
      const Vector<float, 2> pair = terms.pair(i);
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        scores.raw[i + half] = __fmaf_rz(pair[half], scale, scores.raw[i + half]);
        if (pair[half] == -infinity()) visible[row_of(i)] &= ~(1U << (i / 4 * 2 + half));
      }
    }
  }

  /// The hardware's tanh has 11 bits, too few for a log-sum-exp. Most tiles need only the
  /// polynomial, and a score comes out the same whichever branch its tile takes.
  FOVEAL_DEVICE void cap(Scores<float>& scores) const {
    constexpr float kNear = 0.6F;  // Up to here the polynomial is within 8e-8 of tanh(x) / x.
    const float limit = kNear * params_.cap_log2;
    const auto near = [&](float score) {
      const float x = score * params_.inverse_cap_log2, square = x * x;
      const float series =
          fmaf(fmaf(fmaf(0.015640476F, square, -0.0522311043F), square, 0.133135207F), square,
               -0.333326216F);
      return fmaf(series * square, score, score);
    };
    float largest[2] = {};
    FOVEAL_UNROLL
    for (int i = 0; i < scores.kCount; ++i)
      largest[i % 2] = fmaxf(largest[i % 2], fabsf(scores.raw[i]));
    if (!any_lane(fmaxf(largest[0], largest[1]) > limit)) {
      FOVEAL_UNROLL
      for (float& score : scores.raw) score = near(score);
      return;
    }
    const float rate = 2 * kLog2E * params_.inverse_cap_log2;
    FOVEAL_UNROLL
    for (float& score : scores.raw) {
      const float rest = ptx::reciprocal(1 + ptx::exp2(score * rate));
      score =
          fabsf(score) > limit ? fmaf(rest, -2 * params_.cap_log2, params_.cap_log2) : near(score);
    }
  }

  FOVEAL_DEVICE void add_distances(Scores<float>& scores, int tile) const {
    const float first = tile * kTileKeys + first_column() - rows_.query(0) - rows_.job.level_key();
    FOVEAL_UNROLL
    for (int i = 0; i < scores.kCount; ++i) {
      const float distance = fabsf(first + (column_of(i) - 8 * row_of(i)));
      scores.raw[i] = __fmaf_rz(distance, -slope_log2_, scores.raw[i]);
    }
  }

  const ForwardParams& params_;
  Rows<Config> rows_;
  Vector<float, 2> shifts_;
  float slope_log2_ = 0;
};

}  // namespace foveal::cuda
