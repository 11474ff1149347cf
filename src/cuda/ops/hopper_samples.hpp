#pragma once

#include <vector>

#include "foveal/attention.hpp"

namespace foveal::cuda {

/// Problems that stand for the Hopper kernels' variants: the common ones, and each feature once.
[[nodiscard]] std::vector<AttentionProblem> hopper_samples();

[[nodiscard]] std::vector<AttentionProblem> cache_samples(Precision kernel);

/// With peak weights, as FP8 training asks for them.
[[nodiscard]] std::vector<AttentionProblem> peak_samples(Precision kernel);

/// With all that a kernel of this precision can take quantised beforehand. They have no words.
[[nodiscard]] std::vector<AttentionProblem> staged_hopper_samples(Precision kernel);

}  // namespace foveal::cuda
