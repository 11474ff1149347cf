// A consumer thread's two rows, on their way out to global memory.
#pragma once

#include "cuda/device/packed_rows.cuh"
#include "cuda/device/tiled/rows.cuh"

namespace foveal::cuda {

/// Of plain attention on the scores that the loop saw.
template <ForwardConfig Config>
struct RowResults {
  static constexpr int kCount = Config.output_dim() / 2;

  float outputs[kCount];  ///< In fragment order.
  float log2_sums[2];     ///< Of 2^score.
  /// A score's weight is 2^(score - base) / sum. A huge base swallows the sum above.
  float bases[2], sums[2];
};

template <ForwardConfig Config>
class RowOutput {
 public:
  /// `shifts` are what the loop's scores lack, in natural units.
  FOVEAL_DEVICE RowOutput(const ForwardParams& params, Rows<Config> rows,
                          RowResults<Config> results, Vector<float, 2> shifts)
      : rows_(rows) {
    float factors[2] = {1, 1};
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      blind_[row] = band_of<Config>(rows.job).is_blind(rows.query(row)) ||
                    (Config.with_seen && results.log2_sums[row] == -infinity());
      lses_[row] = blind_[row] ? -infinity() : shifts[row] + results.log2_sums[row] * kLn2;
      if constexpr (Config.scaled_values())
        factors[row] = rows.of_key_head(params, params.terms.value_scale);
      if constexpr (Config.dropout) factors[row] *= params.dropout.gain;
      if constexpr (Config.sinks)
        factors[row] *= add_sink(lses_[row], rows.of_head(params, params.terms.sinks, -infinity()));
    }
    if constexpr (Config.scaled_values() || Config.sinks || Config.dropout)
      scale_rows<results.kCount>(results.outputs, factors);
    packed_.pack(results.outputs);
  }

  /// Rows that see no key get 0.
  FOVEAL_DEVICE void write(const ForwardParams& params) const {
    u8* head = params.output.head_start(rows_.head());
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const int query = rows_.query(row);
      const bool exists = query < rows_.end_query();
      packed_.template write<Config.value_dim>(row, head + query * params.output.token_stride_bytes,
                                               exists, blind_[row]);
    }
    write_lses(params);
  }

  /// The same in a quarter of the instructions. `room` is shared memory for 16 rows, the warp's
  /// own.
  template <int RowBytes>
  FOVEAL_DEVICE void write_through(void* room, const ForwardParams& params) {
    if constexpr (Config.output == DType::float32) {
      write(params);
    } else {
      if (any_lane(blind_[0] | blind_[1])) packed_.clear(blind_);
      const int first = rows_.first_query + thread_index() % kWarpgroupThreads / 32 * 16;
      const i64 stride_bytes = params.output.token_stride_bytes;
      packed_.template write_through<Config.value_dim, RowBytes>(
          static_cast<u8*>(room), params.output.head_start(rows_.head()) + first * stride_bytes,
          stride_bytes, rows_.end_query() - first);
      write_lses(params);
    }
  }

 private:
  FOVEAL_DEVICE void write_lses(const ForwardParams& params) const {
    if (params.lse == nullptr) return;
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const int query = rows_.query(row);
      if (query < rows_.end_query() && lane_index() % 4 == 0)
        params.lse[i64(rows_.head()) * params.queries + query] = lses_[row];
    }
  }

  /// Returns the share of the weight that is left to the keys.
  static FOVEAL_DEVICE float add_sink(float& lse, float sink) {
    if (sink == -infinity()) return 1;
    const float share = __fdividef(1, 1 + expf(sink - lse));
    lse = fmaxf(lse, sink) + log1pf(expf(-fabsf(sink - lse)));
    return share;
  }

  Rows<Config> rows_;
  PackedRows<Config.output, RowResults<Config>::kCount> packed_;
  float lses_[2];
  bool blind_[2];
};

}  // namespace foveal::cuda
