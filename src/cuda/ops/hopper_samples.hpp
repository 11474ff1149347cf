#pragma once

#include <vector>

#include "foveal/attention.hpp"

namespace foveal::cuda {

/// Problems that stand for the Hopper kernels' variants: the common ones, and each feature once.
[[nodiscard]] std::vector<AttentionProblem> hopper_samples();

}  // namespace foveal::cuda
