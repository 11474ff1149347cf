// The sinks' gradient. A block sums one element, always in the same order.
#pragma once

#include "cuda/device/general/sink_params.hpp"
#include "cuda/device/general/warp_sum.cuh"
#include "cuda/device/ptx/sync.cuh"

namespace foveal::cuda {

/// This thread's share of one head of one sequence.
FOVEAL_DEVICE float sink_gradient_part(const SinkParams& params, i64 index, i64 head) {
  const float sink = params.sinks.number(0, 0, index, head);
  if (sink == -infinity()) return 0;  // So may the log-sum-exp be.
  const Sequence sequence = params.sequences.at(index);
  const i64 first =
      (sequence.batch * params.heads + head) * params.sequences.queries + sequence.first_query;
  float sum = 0;
  for (int row = threadIdx.x; row < sequence.mask.queries; row += kSinkThreads) {
    RowMass mass = params.of_rows.masses ? params.of_rows.masses[first + row] : RowMass{};
    if (!(mass.sum > 0)) mass = {params.lse[first + row], 1};
    sum -= expf(sink - mass.top) / mass.sum * params.of_rows.terms[first + row];
  }
  return sum;
}

FOVEAL_DEVICE void sum_sink_gradient(const SinkParams& params) {
  ptx::take_place_in_queue();
  if (params.of_rows.only_if && *params.of_rows.only_if == 0) return;
  constexpr int kWarps = kSinkThreads / 32;
  __shared__ float warp_sums[kWarps];
  for (i64 element = blockIdx.x; element < params.rows * params.columns; element += gridDim.x) {
    float sum = 0;
    for (i64 index = element / params.columns; index < params.sequences.count;
         index += params.rows) {
      for (i64 head = element % params.columns; head < params.heads; head += params.columns) {
        sum += sink_gradient_part(params, index, head);
      }
    }
    sum = warp_sum(sum);
    if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = warp_sum(threadIdx.x < kWarps ? warp_sums[threadIdx.x] : 0);
    if (threadIdx.x == 0) params.gradient[element] = sum;
    __syncthreads();
  }
}

}  // namespace foveal::cuda
