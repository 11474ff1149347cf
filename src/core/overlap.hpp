// Whether strided tensors share memory. Address ranges cannot tell: the Q, K and V slices of a
// fused projection interleave without touching.
#pragma once

#include "foveal/tensor.hpp"

namespace foveal {

/// Errs towards true, and only for strides so irregular that the search gives up.
[[nodiscard]] bool may_overlap(const TensorDesc& a, const void* a_address, const TensorDesc& b,
                               const void* b_address);

/// Whether two elements may have one address: true unless each axis steps over all smaller ones.
[[nodiscard]] bool may_overlap_itself(const TensorDesc& tensor);

}  // namespace foveal
