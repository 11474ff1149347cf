// What the two passes of the tiled kernels share on the host.
#pragma once

#include "core/kernel.hpp"
#include "cuda/device/tiled/params.hpp"

namespace foveal::cuda {

using foveal::name_of;
[[nodiscard]] const char* name_of(Family family);
[[nodiscard]] std::string target_of(Family family, int sm);
/// Objects to a GPU that is older than `oldest_sm`, or for Hopper's kernels any other than theirs.
[[nodiscard]] Refusal why_not_on(const DeviceInfo& device, Family family, int oldest_sm);

/// Why the kernels cannot count the call's work, or the copy engine address K and V.
[[nodiscard]] Refusal why_too_large(const AttentionProblem& problem, int block_queries);
[[nodiscard]] Refusal why_uncopyable(std::initializer_list<const TensorDesc*> tensors);

/// Of a 16-bit tensor's first `tokens`; the copy engine reads none after them. A box is one panel.
[[nodiscard]] TensorMap encode_map(const TensorDesc& tensor, const void* address, int tokens,
                                   int box_tokens);

[[nodiscard]] Softcap softcap_of(const AttentionProblem& problem);

}  // namespace foveal::cuda
