// The hook that finds each row's largest weight. Neither softmax knows it: their references follow
// the largest score only when they must.
#pragma once

#include "cuda/device/tiled/output.cuh"

namespace foveal::cuda {

template <ForwardConfig Config>
class Peaks {
 public:
  template <class Raw, int Keys>
  FOVEAL_DEVICE void observe(const Scores<Raw, Keys>& scores) {
    if constexpr (Config.peaks) {
      FOVEAL_UNROLL
      for (int row = 0; row < 2; ++row)
        tops_[row] = fmaxf(tops_[row], __fmul_rz(scores.peak(row), scores.scale[row]));
    }
  }

  FOVEAL_DEVICE void write(const ForwardParams& params, Rows<Config> rows,
                           const RowResults<Config>& results) const {
    if constexpr (Config.peaks) {
      FOVEAL_UNROLL
      for (int row = 0; row < 2; ++row) {
        const float top = quad_max(tops_[row]);
        const int query = rows.query(row);
        // Weights that were rounded before they were summed may add up to less than the largest.
        const float peak = ptx::min_or_nan(
            ptx::exp2(top - results.bases[row]) * ptx::reciprocal(results.sums[row]), 1);
        if (query < rows.end_query() && lane_index() % 4 == 0)
          params.peaks[i64(rows.head()) * params.queries + query] = top == -infinity() ? 0 : peak;
      }
    }
  }

 private:
  float tops_[2] = {-infinity(), -infinity()};  // Of this thread's keys, in units of log2.
};

}  // namespace foveal::cuda
