// The kernel table, and the choice from it. Pure: any device can be described.
#pragma once

#include "core/kernel.hpp"

namespace foveal {

[[nodiscard]] const KernelList& kernel_table();

/// For a valid problem. An unknown forced kernel is an invalid argument.
[[nodiscard]] Explanation explain(const AttentionProblem& problem, const DeviceInfo& device);

/// For a valid problem. Throws ErrorCode::unsupported, with each kernel's reason, if none can run.
[[nodiscard]] const Kernel& choose_kernel(const AttentionProblem& problem,
                                          const DeviceInfo& device);

}  // namespace foveal
