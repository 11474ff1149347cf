// The backward table, and the choice from it. Pure: any device can be described.
#pragma once

#include "core/backward_kernel.hpp"

namespace foveal {

[[nodiscard]] const BackwardKernelList& backward_kernel_table();

/// Where a backward kernel's output and log-sum-exp come from. Its weights must be those that made
/// them, or the rows of dS would not sum to zero.
struct Statistics {
  AttentionProblem source;  ///< Its precision is that of its kernel.
  bool rerun;               ///< Otherwise the caller's own serve.
};

/// For a valid problem that the kernel can run.
[[nodiscard]] Statistics statistics_for(const BackwardKernel& kernel,
                                        const BackwardProblem& problem, const DeviceInfo& device);

/// For a valid problem. An unknown forced kernel is an invalid argument.
[[nodiscard]] Explanation explain(const BackwardProblem& problem, const DeviceInfo& device);

/// For a valid problem. Throws ErrorCode::unsupported, with each kernel's reason, if none can run.
[[nodiscard]] const BackwardKernel& choose_kernel(const BackwardProblem& problem,
                                                  const DeviceInfo& device);

/// For a valid problem whose batch and heads are not empty: the most that any kernel which the call
/// allows could ask for, after any forward kernel. A rerun of that is not counted.
[[nodiscard]] size_t workspace_bound(const BackwardProblem& largest, const DeviceInfo& device);

}  // namespace foveal
