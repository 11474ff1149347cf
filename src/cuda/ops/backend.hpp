// What the core sees of the CUDA back end.
#pragma once

#include "core/backward_kernel.hpp"
#include "core/staged_layout.hpp"

namespace foveal::cuda {

[[nodiscard]] KernelList kernels();
[[nodiscard]] BackwardKernelList backward_kernels();
[[nodiscard]] StagedLayoutList staged_layouts();

}  // namespace foveal::cuda
