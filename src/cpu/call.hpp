#pragma once

#include "cpu/routines.hpp"

namespace foveal::cpu {

[[nodiscard]] ByteStrides byte_strides(const TensorDesc& tensor);

/// Without `buffers`, for planning only.
[[nodiscard]] Call call_of(const AttentionProblem& problem, const AttentionBuffers& buffers = {});

}  // namespace foveal::cpu
