// What the two passes on Hopper share on the host.
#pragma once

#include "core/kernel.hpp"
#include "cuda/device/hopper/params.hpp"

namespace foveal::cuda {

/// Why the kernels cannot count the call's work, or the copy engine address K and V.
[[nodiscard]] Refusal why_too_large(const AttentionProblem& problem, int block_queries);
[[nodiscard]] Refusal why_uncopyable(std::initializer_list<const TensorDesc*> tensors);

/// Of a 16-bit tensor's first `tokens`; the copy engine reads none after them. A box is one panel.
[[nodiscard]] TensorMap encode_map(const TensorDesc& tensor, const void* address, int tokens,
                                   int box_tokens);

[[nodiscard]] Softcap softcap_of(const AttentionProblem& problem);

}  // namespace foveal::cuda
