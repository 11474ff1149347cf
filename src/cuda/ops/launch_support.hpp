// What every GPU kernel needs of the caller's tensors, and how they are described to it.
#pragma once

#include <string>

#include "core/kernel.hpp"
#include "cuda/device/operands.hpp"

namespace foveal::cuda {

/// As kernel source spells it.
[[nodiscard]] std::string spelling_of(DType dtype);

/// Why the tensor's rows cannot be moved 16 bytes at a time.
[[nodiscard]] Refusal why_unaligned(const char* name, const TensorDesc& tensor);

/// Without an address, which a plan does not know.
[[nodiscard]] TensorView view_of(const TensorDesc& tensor);

[[nodiscard]] inline TensorView at_address(TensorView view, const void* address) {
  view.data = static_cast<u8*>(const_cast<void*>(address));
  return view;
}

}  // namespace foveal::cuda
