// The two policies for Q·K. Each says how Q is staged, how a step of K is loaded, and how the two
// are multiplied. An object belongs to one thread.
#pragma once

#include "cuda/device/mma/loaders.cuh"
#include "cuda/device/tiled/queries.cuh"

namespace foveal::cuda::mma {

template <ForwardConfig Config>
using QueryTiles = u8[Config.consumers][kWarpgroupQueries * Config.key_row_bytes()];

template <ForwardConfig Config, DType Type, class Sum, class Keys>
FOVEAL_DEVICE void multiply_queries(Scores<Sum, Config.step_keys> (&products)[Config.strips],
                                    const QueryTiles<Config>& queries, Keys keys) {
  constexpr int kRowBytes = Config.key_row_bytes();
  const Tile<kWarpgroupQueries, kRowBytes> tile(queries[consumer_of<Config>(0)]);
  const int row = thread_index() % kWarpgroupThreads / 32 * 16;
  constexpr int kBytes = Config.score_bytes() * Config.key_dim;
  multiply<ProductShape{Type, kBytes, Config.step_keys, Config.strips, !Config.int8_scores}>(
      [&](int strip, int key) { return products[strip].raw + key / 2; },
      [&](int strip, int byte) { return tile.later(strip).as_left(row, byte); },
      [&](int key, int byte) { return keys.as_right(key, byte); });
}

/// Q and K in 16 bits.
template <ForwardConfig Config>
class WideScores {
  using Loader = TokenLoader<Config, Operand::keys>;

 public:
  struct Shared {
    Select<Config.half_scores, RowFactors<Config>, float> rows;
    typename Loader::Shared keys;

    FOVEAL_DEVICE void locate(const ForwardParams& params, ScoutedJob job) {
      keys.locate(params, job);
    }
  };

  FOVEAL_DEVICE WideScores(const ForwardParams& params, ScoutedJob job, Shared& shared,
                           QueryTiles<Config>& queries, u8* keys)
      : params_(params),
        shared_(shared),
        queries_(queries),
        keys_(params, job, keys, shared.keys) {}

  FOVEAL_DEVICE void fetch(Stop<Config> stop) {
    if (stop.tasks == 0) return keys_.fetch_nothing();
    keys_.fetch(stop);
  }
  FOVEAL_DEVICE void land() { keys_.land(); }

  FOVEAL_DEVICE void stage(int consumer, Rows<Config> rows, const QueryChunks<Config>& query) {
    const ScoreScale scale = rows.scale(params_);
    scale_log2_ = scale.log2;
    if constexpr (Config.half_scores) {
      float factors[2];
      FOVEAL_UNROLL
      for (int row = 0; row < 2; ++row) {
        float reach = 0;
        FOVEAL_UNROLL
        for (int i = 0; i < query.kCount; ++i) reach = finite_reach(reach, query.chunks[row][i]);
        const HalfScale half(quad_max(reach), kHalfTopExponent);
        factors[row] = half.factor * scale.sign;
        if (lane_index() % 4 == 0)
          shared_.rows.scales(consumer)[row] = __fmul_rz(half.inverse, scale.log2);
      }
      stage_queries(queries_[consumer], query,
                    [&](int row, const auto& chunk) { return in_halves(chunk, factors[row]); });
    } else {
      stage_signed_queries(queries_[consumer], query, scale.sign);
    }
  }

  FOVEAL_DEVICE void multiply(Scores<float, Config.step_keys> (&scores)[Config.strips]) const {
    FOVEAL_UNROLL
    for (int strip = 0; strip < Config.strips; ++strip)
      scores[strip] = {.scale = {scale_log2_, scale_log2_}};
    constexpr DType kType = Config.half_scores ? DType::float16 : Config.element();
    multiply_queries<Config, kType>(scores, queries_, keys_.view());
    if constexpr (Config.half_scores) {
      FOVEAL_UNROLL
      for (int strip = 0; strip < Config.strips; ++strip)
        undo_halving(scores[strip], consumer_of<Config>(strip));
    }
  }

  FOVEAL_DEVICE Vector<float, 2> shifts(int /*consumer*/) const { return {}; }

 private:
  /// Rounding towards zero cannot overflow.
  FOVEAL_DEVICE void undo_halving(Scores<float, Config.step_keys>& scores, int consumer) const {
    const Vector<float, 2> of_rows = shared_.rows.scales(consumer);
    FOVEAL_UNROLL
    for (int i = 0; i < scores.kCount; ++i) {
      const auto of_keys = load<Vector<float, 2>>(&keys_.factors()[first_column() + i / 4 * 8]);
      scores.raw[i] = __fmul_rz(scores.raw[i], __fmul_rz(of_rows[row_of(i)], of_keys[i % 2]));
    }
    scores.scale[0] = scores.scale[1] = 1;
  }

  const ForwardParams& params_;
  Shared& shared_;
  QueryTiles<Config>& queries_;
  Loader keys_;
  float scale_log2_;
};

/// Q and centred K in INT8.
template <ForwardConfig Config>
class CodedScores {
 public:
  struct Shared {
    RowFactors<Config> rows;
    const u8* codes;  ///< These two are of the job's first tile.
    const float* scales;

    FOVEAL_DEVICE void locate(const ForwardParams& params, ScoutedJob job) {
      const QuantizedKeys& keys = params.quantized_keys;
      const HeadPlace place = head_place<Config.staged_keys>(params, keys.strides, job);
      codes = place.of_tile(keys.codes, 0, kTileKeys * kDim);
      scales = place.of_tile(keys.scales, 0, kKeyScalesPerTile);
    }
  };

  FOVEAL_DEVICE CodedScores(const ForwardParams& params, ScoutedJob, Shared& shared,
                            QueryTiles<Config>& queries, u8* keys)
      : params_(params), shared_(shared), queries_(queries), keys_(keys) {}

  FOVEAL_DEVICE void fetch(Stop<Config> stop) {
    if (stop.tasks == 0) return keys_.fetch_nothing();
    constexpr int kPitch = smaller(kDim, kPanelRowBytes);
    const u8* codes =
        shared_.codes + i64(stop.tile()) * (kTileKeys * kDim) + stop.first_in_tile() * kPitch;
    keys_.template fetch<kPitch>(
        [&](int key, int byte) { return codes + paneled<kTileKeys, kDim>(key, byte); });
    key_scale_ = shared_.scales[stop.tile() * kKeyScalesPerTile + thread_index() % 4];
  }
  FOVEAL_DEVICE void land() { keys_.land(); }

  FOVEAL_DEVICE void stage(int consumer, Rows<Config> rows, const QueryChunks<Config>& query) {
    Int8Queries<Config>::stage(queries_[consumer], shared_.rows, consumer, params_, rows, query);
  }

  /// The sums start from the bits of a float whose last place is 1, and which no product of 256
  /// channels can carry into another exponent. That spares the conversion, which is slow.
  FOVEAL_DEVICE void multiply(Scores<float, Config.step_keys> (&scores)[Config.strips]) const {
    Scores<int, Config.step_keys> products[Config.strips];
    constexpr int kCount = Config.step_keys / 2;
    FOVEAL_UNROLL
    for (int i = 0; i < Config.strips * kCount; ++i)
      products[i / kCount].raw[i % kCount] = bits_of(kIntegerRounder);
    multiply_queries<Config, DType::int8>(products, queries_, keys_.view());
    FOVEAL_UNROLL
    for (int strip = 0; strip < Config.strips; ++strip) {
      const Vector<float, 2> of_rows = shared_.rows.scales(consumer_of<Config>(strip));
      FOVEAL_UNROLL
      for (int row = 0; row < 2; ++row)
        scores[strip].scale[row] = product_scale(of_rows[row], key_scale_);
      FOVEAL_UNROLL
      for (int i = 0; i < kCount; ++i)
        scores[strip].raw[i] = float_from_bits(products[strip].raw[i]) -
                               (Config.lifted_scores() ? 0 : kIntegerRounder);
    }
  }

  FOVEAL_DEVICE Vector<float, 2> shifts(int consumer) const {
    return shared_.rows.shifts(consumer);
  }

 private:
  static constexpr int kDim = Config.tile_dim();

  const ForwardParams& params_;
  Shared& shared_;
  QueryTiles<Config>& queries_;
  CodeLoader<Config.step_keys, kDim, Config.threads()> keys_;
  float key_scale_;
};

}  // namespace foveal::cuda::mma
