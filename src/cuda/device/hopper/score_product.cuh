// The two policies for Q·K. Each says how a tile of K is loaded, and how it is multiplied.
// An object belongs to one consumer thread and one block of queries.
#pragma once

#include "cuda/device/hopper/panels.cuh"
#include "cuda/device/ptx/wgmma.cuh"
#include "cuda/device/tiled/queries.cuh"

namespace foveal::cuda {

/// The warp's 16 rows of Q, or of its first panel, which no other warp reads. They are spent, and
/// free for other use, from the last tile to the next job.
template <int RowBytes>
FOVEAL_DEVICE void* rows_of_warp(u8* queries) {
  return queries + thread_index() % kWarpgroupThreads / 32 * 16 * RowBytes;
}

/// Q and K as floating numbers: in 16 bits, or in the FP8 that they came in.
template <ForwardConfig Config>
class FloatScores {
 public:
  static constexpr int kRowBytes = kPanelRowBytes;
  static constexpr int kLoadBytes = kTileKeys * Config.key_row_bytes();

  struct alignas(1024) Shared {
    u8 queries[Config.consumers][kWarpgroupQueries * Config.key_row_bytes()];
    u8 keys[Config.stages][kLoadBytes];
  };

  static FOVEAL_DEVICE void load_keys(Shared& shared, int stage, const ForwardParams& params,
                                      const Job<Config>& job, int tile, u32 barrier) {
    copy_panels<kTileKeys>(shared.keys[stage], params.key_map, place_of(params, job, tile),
                           barrier);
  }

  FOVEAL_DEVICE FloatScores(Shared& shared, int consumer, const ForwardParams& params,
                            Rows<Config> rows, const QueryChunks<Config>& query)
      : shared_(shared), consumer_(consumer) {
    const ScoreScale scale = rows.scale(params);
    scale_log2_ = scale.log2;
    stage_signed_queries(shared.queries[consumer], query, scale.sign);
  }

  /// With the tile's first `Keys`. Calls meanwhile(scales) while the tensor cores work.
  template <int Keys, class Meanwhile>
  FOVEAL_DEVICE Scores<float, Keys> multiply(int stage, Meanwhile meanwhile) const {
    const auto queries =
        ptx::Descriptor::of<kPanelRowBytes>(shared_.queries, unhoisted(consumer_, stage));
    const auto keys = ptx::Descriptor::of<kPanelRowBytes>(shared_.keys, stage);
    Scores<float, Keys> scores;
    ptx::wgmma_begin();
    FOVEAL_UNROLL
    for (int byte = 0; byte < kBytes * Config.key_dim; byte += 32) {
      const int panel = byte / kPanelRowBytes, within = byte % kPanelRowBytes;
      const auto left = queries + (panel * kQueryPanelBytes + within);
      const auto right = keys + (panel * kPanelBytes + within);
      if constexpr (Config.fp8_scores) {
        ptx::wgmma_fp8<Config.input, Config.input>(scores.raw, left, right, byte > 0);
      } else {
        ptx::wgmma<Config.element()>(scores.raw, left, right, byte > 0);
      }
    }
    ptx::wgmma_commit();
    scores.scale[0] = scores.scale[1] = scale_log2_;
    meanwhile(scores.scale);
    ptx::wgmma_await<0>();
    ptx::pin(scores.raw);
    return scores;
  }

  FOVEAL_DEVICE Vector<float, 2> shifts() const { return {}; }
  FOVEAL_DEVICE void* spent_rows() const {
    return rows_of_warp<kRowBytes>(shared_.queries[consumer_]);
  }

 private:
  static constexpr int kBytes = Config.score_bytes();
  static constexpr int kQueryPanelBytes = kWarpgroupQueries * kPanelRowBytes;

  Shared& shared_;
  int consumer_;
  float scale_log2_;
};

/// Q and centred K in INT8.
template <ForwardConfig Config>
class Int8Scores {
 public:
  static constexpr int kCodeBytes = kTileKeys * Config.tile_dim();
  static constexpr int kRowBytes = smaller(Config.tile_dim(), kPanelRowBytes);
  static constexpr int kScaleBytes = kKeyScalesPerTile * sizeof(float);
  static constexpr int kLoadBytes = kCodeBytes + kScaleBytes;

  struct alignas(1024) Shared {
    u8 queries[Config.consumers][kWarpgroupQueries * Config.tile_dim()];
    u8 keys[Config.stages][kCodeBytes];
    float key_scales[Config.stages][kKeyScalesPerTile];
    RowFactors<Config> factors;
    alignas(16) u32 largest_bytes[Config.consumers][32];  // Whose product is the lift.
  };

  static FOVEAL_DEVICE void load_keys(Shared& shared, int stage, const ForwardParams& params,
                                      const Job<Config>& job, int tile, u32 barrier) {
    const QuantizedKeys& keys = params.quantized_keys;
    const HeadPlace place = head_place<Config.staged_keys>(params, keys.strides, job);
    ptx::copy_bytes(ptx::shared_address(shared.keys[stage]),
                    place.of_tile(keys.codes, tile, kCodeBytes), kCodeBytes, barrier);
    ptx::copy_bytes(ptx::shared_address(shared.key_scales[stage]),
                    place.of_tile(keys.scales, tile, kKeyScalesPerTile), kScaleBytes, barrier);
  }

  FOVEAL_DEVICE Int8Scores(Shared& shared, int consumer, const ForwardParams& params,
                           Rows<Config> rows, const QueryChunks<Config>& query)
      : shared_(shared), consumer_(consumer) {
    Int8Queries<Config>::stage(shared.queries[consumer], shared.factors, consumer, params, rows,
                               query);
    if (kLifts && thread_index() % kWarpgroupThreads < 32)
      shared.largest_bytes[consumer][lane_index()] = ~0U;
  }

  template <int Keys, class Meanwhile>
  FOVEAL_DEVICE Scores<int, Keys> multiply(int stage, Meanwhile meanwhile) const {
    const auto queries =
        ptx::Descriptor::of<kRowBytes>(shared_.queries, unhoisted(consumer_, stage));
    const auto keys = ptx::Descriptor::of<kRowBytes>(shared_.keys, stage);
    Scores<int, Keys> scores;
    ptx::wgmma_begin();
    if constexpr (kLifts) {
      const auto bytes = ptx::Descriptor::repeating(shared_.largest_bytes, consumer_);
      ptx::wgmma_uint8(scores.raw, bytes, bytes, false);
    }
    FOVEAL_UNROLL
    for (int byte = 0; byte < Config.key_dim; byte += 32) {
      ptx::wgmma_int8(scores.raw, queries + paneled<kWarpgroupQueries, Config.tile_dim()>(0, byte),
                      keys + paneled<kTileKeys, Config.tile_dim()>(0, byte), kLifts || byte > 0);
    }
    ptx::wgmma_commit();
    const float key_scale = shared_.key_scales[stage][lane_index() % 4];
    const Vector<float, 2> query_scales = shared_.factors.scales(consumer_);
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row)
      scores.scale[row] = product_scale(query_scales[row], key_scale);
    meanwhile(scores.scale);
    ptx::wgmma_await<0>();
    ptx::pin(scores.raw);
    return scores;
  }

  FOVEAL_DEVICE Vector<float, 2> shifts() const { return shared_.factors.shifts(consumer_); }

  FOVEAL_DEVICE void* spent_rows() const {
    return rows_of_warp<kRowBytes>(shared_.queries[consumer_]);
  }

 private:
  static constexpr bool kLifts = Config.product_lift() > 0;

  Shared& shared_;
  int consumer_;
};

}  // namespace foveal::cuda
