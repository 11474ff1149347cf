// A model of the Hopper kernels' time, good enough to rank them.
#pragma once

#include "core/device_info.hpp"
#include "foveal/attention.hpp"

namespace foveal::cuda {

/// The whole call, preparation included, for a problem that the kernels accept.
[[nodiscard]] double hopper_microseconds(Precision kernel, const AttentionProblem& problem,
                                         const DeviceInfo& device);

}  // namespace foveal::cuda
