// Problems that stand for the tiled kernels' variants on a device: the common ones, and each
// feature once. Each has its kernel forced.
#pragma once

#include <vector>

#include "core/device_info.hpp"
#include "foveal/backward.hpp"

namespace foveal::cuda {

[[nodiscard]] std::vector<AttentionProblem> forward_samples(const DeviceInfo& device);
[[nodiscard]] std::vector<BackwardProblem> backward_samples(const DeviceInfo& device);

}  // namespace foveal::cuda
