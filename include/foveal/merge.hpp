#pragma once

#include <span>

#include "foveal/error.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

/// The result of attention over some of the keys.
struct PartialResult {
  TensorDesc output;
  TensorDesc lse;  ///< float32 [1, batch, heads, queries]
  const void* output_data = nullptr;
  const void* lse_data = nullptr;
};

/// Joins up to 32 results over disjoint keys into the result over all of them. `lse` is contiguous
/// [batch, heads, queries]; neither it nor the output may overlap a part. On a GPU, the first call
/// compiles a kernel. `cpu_threads` and `stream` are as for attention. Shares are only as fine as
/// the log-sum-exps: in a row masked throughout by a huge finite number, all parts count alike.
void merge(std::span<const PartialResult> parts, const TensorDesc& output, void* output_data,
           float* lse, int cpu_threads = 0, void* stream = nullptr);

/// Where the gradients of one part go. Each is contiguous, with the shape and type of its tensor.
struct PartialGradients {
  void* output = nullptr;
  void* lse = nullptr;
};

/// The backward pass of `merge`. `merged_gradient` holds the gradients of its two results, with any
/// strides. `gradients` has an entry for each part, and they may overlap nothing. Where a part's
/// log-sum-exp is -inf its gradients are 0, whatever its output holds.
void merge_backward(std::span<const PartialResult> parts, const PartialResult& merged_gradient,
                    std::span<const PartialGradients> gradients, int cpu_threads = 0,
                    void* stream = nullptr);

}  // namespace foveal
