// A consumer thread's two rows, on their way out to global memory.
#pragma once

#include "cuda/device/hopper/rows.cuh"

namespace foveal::cuda {

/// Of plain attention on the scores that the loop saw.
template <ForwardConfig Config>
struct RowResults {
  static constexpr int kCount = Config.output_dim() / 2;

  float outputs[kCount];  ///< In fragment order.
  float log2_sums[2];     ///< Of 2^score.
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
      if constexpr (Config.scaled_inputs())
        factors[row] = rows.of_key_head(params, params.terms.value_scale);
      if constexpr (Config.sinks)
        factors[row] *= add_sink(lses_[row], rows.of_head(params, params.terms.sinks, -infinity()));
    }
    if constexpr (Config.scaled_inputs() || Config.sinks)
      scale_rows<results.kCount>(results.outputs, factors);
    FOVEAL_UNROLL
    for (int i = 0; i < results.kCount; i += 2) {
      if constexpr (kSingle) {
        pairs_[i / 2] = {results.outputs[i], results.outputs[i + 1]};
      } else {
        pairs_[i / 2] = ptx::pack_pair<Config.output>(results.outputs[i], results.outputs[i + 1]);
      }
    }
  }

  /// Rows that see no key get 0.
  FOVEAL_DEVICE void write(const ForwardParams& params) const {
    // In 16 bits, neighbouring lanes trade halves. So a quad fills a 32-byte sector with each
    // store.
    const u32 lane = lane_index();
    const bool odd = lane % 2 == 1;
    constexpr int kStores = ceil_div(Config.value_dim, kSingle ? 8 : 16);
    const auto inside = [&](int i) { return kSingle || 16 * i + 16 <= Config.value_dim || !odd; };
    u8* head = params.output.head_start(rows_.head()) +
               (kSingle ? lane % 4 * 8 : lane % 2 * 16 + lane % 4 / 2 * 8);
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const int query = rows_.query(row);
      const bool exists = query < rows_.end_query();
      u8* token = head + query * params.output.token_stride_bytes;
      FOVEAL_UNROLL
      for (int i = 0; i < kStores; ++i) {
        if constexpr (kSingle) {
          if (exists) store(token + 32 * i, pairs_[2 * i + row]);
        } else {
          const u32 left = pairs_[4 * i + row], right = pairs_[4 * i + row + 2];
          const u32 traded = __shfl_xor_sync(kAllLanes, odd ? left : right, 1);
          const Vector<u32, 2> channels{odd ? traded : left, odd ? right : traded};
          if (inside(i) && exists) store(token + 32 * i, channels);
        }
      }
      if (exists && blind_[row]) {
        FOVEAL_UNROLL
        for (int i = 0; i < kStores; ++i) {
          if (inside(i)) store(token + 32 * i, Vector<u32, 2>{});
        }
      }
      if (params.lse && exists && lane % 4 == 0)
        params.lse[i64(rows_.head()) * params.queries + query] = lses_[row];
    }
  }

 private:
  static constexpr bool kSingle = Config.output == DType::float32;

  /// Returns the share of the weight that is left to the keys.
  static FOVEAL_DEVICE float add_sink(float& lse, float sink) {
    if (sink == -infinity()) return 1;
    const float share = __fdividef(1, 1 + expf(sink - lse));
    lse = fmaxf(lse, sink) + log1pf(expf(-fabsf(sink - lse)));
    return share;
  }

  Rows<Config> rows_;
  Select<kSingle, Vector<float, 2>, u32> pairs_[RowResults<Config>::kCount / 2];
  float lses_[2];
  bool blind_[2];
};

}  // namespace foveal::cuda
