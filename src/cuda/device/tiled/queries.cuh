// Q on its way from registers to a consumer's tile in shared memory: [panel][query][bytes],
// swizzled. A warp writes only the rows that it will read.
#pragma once

#include "cuda/device/tiled/rows.cuh"

namespace foveal::cuda {

/// Of each quad's two rows. It lives in shared memory, since the main loop has no registers for it.
template <ForwardConfig Config>
class RowFactors {
 public:
  /// From a raw product to a score in units of log2, but for K's factor.
  FOVEAL_DEVICE Vector<float, 2>& scales(int consumer) {
    return scales_[quad_in_block<Config>(consumer)];
  }
  /// Centring K took scale * q · mean from every score of a row. This is found only where it
  /// matters: for a log-sum-exp, a sink or a cap.
  FOVEAL_DEVICE Vector<float, 2>& shifts(int consumer) {
    return shifts_[quad_in_block<Config>(consumer)];
  }

 private:
  Vector<float, 2> scales_[Config.consumer_threads() / 4], shifts_[Config.consumer_threads() / 4];
};

/// Stores convert(row, chunk) for each chunk, as floating numbers.
template <ForwardConfig Config, class Convert>
FOVEAL_DEVICE void stage_queries(u8* tile, const QueryChunks<Config>& query, Convert convert) {
  constexpr int kBytes = Config.score_bytes();
  const int first_row = row_in_warpgroup(0), first_byte = kBytes * query.first_channel(0);
  FOVEAL_UNROLL
  for (int row = 0; row < 2; ++row) {
    FOVEAL_UNROLL
    for (int i = 0; i < query.kCount; ++i) {
      const int byte = 32 * kBytes * i;
      store(tile + (byte / kPanelRowBytes * kWarpgroupQueries + 8 * row) * kPanelRowBytes +
                swizzled<kPanelRowBytes>(first_row, first_byte + byte % kPanelRowBytes),
            convert(row, query.chunks[row][i]));
    }
  }
}

/// `sign` is a pair.
template <DType E>
FOVEAL_DEVICE Vector<u32, 4> with_sign(Channels<E, 8> chunk, u32 sign) {
  FOVEAL_UNROLL
  for (u32& pair : chunk.pairs.items) pair = ptx::multiply_pair<E>(pair, sign);
  return chunk.pairs;
}

/// A sign of 0 comes with a scale that leaves nothing of any product of FP8.
FOVEAL_DEVICE Vector<u32, 2> with_sign(Vector<u32, 2> codes, u32 sign) {
  const u32 flips = (sign & 0x8000) != 0 ? 0x80808080 : 0;
  return {codes[0] ^ flips, codes[1] ^ flips};
}

template <ForwardConfig Config>
FOVEAL_DEVICE void stage_signed_queries(u8* tile, const QueryChunks<Config>& query, float sign) {
  const u32 pair = ptx::pack_pair<Config.element()>(sign, sign);
  stage_queries(tile, query, [&](int, const auto& chunk) { return with_sign(chunk, pair); });
}

/// Q is quantised here, with a scale per row, so it needs no workspace.
template <ForwardConfig Config>
class Int8Queries {
 public:
  static FOVEAL_DEVICE void stage(u8* tile, RowFactors<Config>& factors, int consumer,
                                  const ForwardParams& params, Rows<Config> rows,
                                  const QueryChunks<Config>& query) {
    const ScoreScale scale = rows.scale(params);
    const int first_row = row_in_warpgroup(0), first_byte = query.first_channel(0);
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const auto keep = [&](float step_log2, auto codes_of) {
        if (lane_index() % 4 == 0) factors.scales(consumer)[row] = step_log2;
        FOVEAL_UNROLL
        for (int i = 0; i < query.kCount; ++i) {
          store(tile + 32 * i / kRowBytes * kWarpgroupQueries * kRowBytes + 8 * row * kRowBytes +
                    swizzled<kRowBytes>(first_row, first_byte + 32 * i % kRowBytes),
                codes_of(i));
        }
      };
      if constexpr (Config.staged_query) {
        keep(__fmul_rz(query.steps[row], scale.log2),
             [&](int i) { return with_sign(query.chunks[row][i], scale.sign); });
      } else {
        if constexpr (Config.key_dim > 128) ptx::keep_order();
        Mixed<8> mixed[QueryChunks<Config>::kCount];
        float reach = 0;
        FOVEAL_UNROLL
        for (int i = 0; i < query.kCount; ++i) {
          mixed[i] = Mixed<8>::of(query.chunks[row][i], {});
          reach = ptx::max_or_nan(reach, mixed[i].reach());
        }
        const QueryQuantum quantum(reduce_lanes<4>(reach, ptx::max_or_nan), scale.sign, scale.log2);
        keep(quantum.step_log2, [&](int i) { return mixed[i].int8_codes(quantum.inverse); });
      }
    }
    // With no keys at all, only a staged Q comes here.
    if (Config.staged_query && params.quantized_keys.means == nullptr) return;
    if (Config.softcap || Config.sinks || params.lse)
      find_shifts(factors, consumer, params, rows, query, scale.whole);
  }

 private:
  static constexpr int kRowBytes = smaller(Config.tile_dim(), kPanelRowBytes);

  static FOVEAL_DEVICE Vector<u32, 2> with_sign(Vector<u32, 2> codes, float sign) {
    if (sign > 0) return codes;
    return {sign < 0 ? __vneg4(codes[0]) : 0, sign < 0 ? __vneg4(codes[1]) : 0};
  }

  static FOVEAL_DEVICE void find_shifts(RowFactors<Config>& factors, int consumer,
                                        const ForwardParams& params, Rows<Config> rows,
                                        const QueryChunks<Config>& query, float scale) {
    ptx::await_earlier_launches();
    const EarlyScale early(scale);
    float products[2] = {};
    const QuantizedKeys& keys = params.quantized_keys;
    const float* means = head_place<Config.staged_keys>(params, keys.strides, rows.job)
                             .of_head(keys.means, Config.tile_dim());
    FOVEAL_UNROLL
    for (int i = 0; i < query.kCount; ++i) {
      if (Config.key_dim > 128 && i % 4 == 0) ptx::keep_order();
      auto mean = load<Vector<float, 8>>(means + query.first_channel(i));
      if constexpr (Config.staged_query) mean = Mixed<8>::of(mean, {}).values;
      FOVEAL_UNROLL
      for (int c = 0; c < 8; ++c) {
        products[0] = fmaf(query.at(0, i, c), mean[c] * early.first, products[0]);
        products[1] = fmaf(query.at(1, i, c), mean[c] * early.first, products[1]);
      }
    }
    const Vector<float, 2> shifts{quad_sum(products[0]) * early.last,
                                  quad_sum(products[1]) * early.last};
    __syncwarp();  // The quad has read the last job's.
    if (lane_index() % 4 == 0) factors.shifts(consumer) = shifts;
  }
};

}  // namespace foveal::cuda
