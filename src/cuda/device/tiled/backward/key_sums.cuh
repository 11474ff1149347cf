// dK and dV, on their way out to global memory.
#pragma once

#include "cuda/device/amax.cuh"
#include "cuda/device/packed_rows.cuh"
#include "cuda/device/tiled/backward/key_job.cuh"

namespace foveal::cuda {

template <int Dim, BackwardConfig Config, int Count>
FOVEAL_DEVICE void write_keys(const KeyJob<Config>& job, const TensorView& tensor,
                              float (&sums)[Count], float factor) {
  scale_rows<Count>(sums, {factor, factor});
  PackedRows<Config.gradient, Count> rows;
  rows.pack(sums);
  u8* head = tensor.head_start(job.batch * tensor.heads.value() + job.key_head);
  FOVEAL_UNROLL
  for (int row = 0; row < 2; ++row) {
    const int key = key_of_row(row);
    rows.template write<Dim>(row, head + (job.first_key + key) * tensor.token_stride_bytes,
                             key >= job.foreign_keys && key < job.band.keys, !job.seen.has(key));
  }
}

/// All that a thread has gathered over its job.
template <BackwardConfig Config, int KeyCount, int ValueCount>
FOVEAL_DEVICE void write_key_sums(const BackwardParams& params, const KeyJob<Config>& job,
                                  float (&key_sums)[KeyCount], float (&value_sums)[ValueCount],
                                  float score_amax) {
  constexpr ForwardConfig kCall = Config.call;
  if constexpr (Config.fp8_sums) {
    const float of_keys = ptx::reciprocal(job.gradient_scale);
    const float of_values = ptx::reciprocal(job.weight_scale);
    scale_rows<KeyCount>(key_sums, {of_keys, of_keys});
    scale_rows<ValueCount>(value_sums, {of_values, of_values});
  }
  if constexpr (Config.sums_keys) {
    write_keys<kCall.key_dim>(job, params.key_gradient, key_sums,
                              params.terms.scale * (kCall.fp8_scores ? job.product_scale : 1));
  }
  if constexpr (Config.sums_values) {
    write_keys<kCall.value_dim>(job, params.value_gradient, value_sums,
                                params.dropout.gain * (kCall.fp8_scores ? job.value_scale : 1));
  }
  if constexpr (Config.score_amax) {
    const float largest = warp_largest(score_amax);
    const bool is_redone = kCall.with_terms() && params.coarse && *params.coarse != 0;
    if (lane_index() == 0 && !is_redone) raise_amax(params.score_amax, largest);
  }
}

}  // namespace foveal::cuda
