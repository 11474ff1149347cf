// The backward table, and the choice from it. Pure: any device can be described.
#pragma once

#include "core/backward_kernel.hpp"

namespace foveal {

[[nodiscard]] const BackwardKernelList& backward_kernel_table();

/// The forward problem whose results a backward kernel is given in place of the caller's, if an
/// 8-bit kernel made those. For a valid problem.
[[nodiscard]] std::optional<AttentionProblem> exact_rerun_of(const AttentionProblem& forward,
                                                             const DeviceInfo& device);

/// For a valid problem. An unknown forced kernel is an invalid argument.
[[nodiscard]] Explanation explain(const BackwardProblem& problem, const DeviceInfo& device);

/// For a valid problem. Throws ErrorCode::unsupported, with each kernel's reason, if none can run.
[[nodiscard]] const BackwardKernel& choose_kernel(const BackwardProblem& problem,
                                                  const DeviceInfo& device);

}  // namespace foveal
