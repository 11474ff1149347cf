// What the core sees of the CUDA back end.
#pragma once

#include <vector>

#include "core/kernel.hpp"
#include "cuda/runtime/program.hpp"

namespace foveal::cuda {

[[nodiscard]] KernelList kernels();

/// Every program that those kernels can ask for, so that all can be compiled with no GPU present.
[[nodiscard]] std::vector<Program> all_programs();

}  // namespace foveal::cuda
