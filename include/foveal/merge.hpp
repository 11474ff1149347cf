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
/// compiles a kernel. `cpu_threads` and `stream` are as for attention.
void merge(std::span<const PartialResult> parts, const TensorDesc& output, void* output_data,
           float* lse, int cpu_threads = 0, void* stream = nullptr);

}  // namespace foveal
