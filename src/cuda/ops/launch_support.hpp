// What every GPU kernel needs of the caller's tensors, and how they are described to it.
#pragma once

#include <string>

#include "core/kernel.hpp"
#include "cuda/device/operands.hpp"
#include "cuda/runtime/architectures.hpp"

namespace foveal::cuda {

/// As kernel source spells it.
[[nodiscard]] std::string spelling_of(DType dtype);

/// The source of the kernel foveal_<name>, which hands its one structure to `function`.
[[nodiscard]] std::string entry_point(std::string_view name, std::string_view params,
                                      std::string_view function, std::string_view launch_bounds);

[[nodiscard]] Refusal why_too_old(const DeviceInfo& device, int oldest_sm);

/// Why the tensor's rows cannot be moved 16 bytes at a time, or `fp8_bytes` if it is FP8.
[[nodiscard]] Refusal why_unaligned(const char* name, const TensorDesc& tensor, int fp8_bytes = 8);

/// Whether neighbouring keys lie side by side, in rows that start on a multiple of `bytes`.
[[nodiscard]] bool has_aligned_rows(const TensorDesc& tensor, int bytes);

/// Of the kernels that use tensor cores.
inline constexpr int kMaxHeadDim = 256;

[[nodiscard]] Refusal why_not_head_dims(const AttentionProblem& problem);
/// The same, and their types.
[[nodiscard]] Refusal why_not_tuned(const AttentionProblem& problem);

/// Without an address, which a plan does not know.
[[nodiscard]] TensorView view_of(const TensorDesc& tensor);

[[nodiscard]] inline TensorView at_address(TensorView view, const void* address) {
  view.data = static_cast<u8*>(const_cast<void*>(address));
  return view;
}

}  // namespace foveal::cuda
