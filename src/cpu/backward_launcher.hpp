#pragma once

#include <memory>

#include "core/backward_kernel.hpp"
#include "cpu/routines.hpp"

namespace foveal::cpu {

[[nodiscard]] std::unique_ptr<BackwardLauncher> make_backward_launcher(
    const BackwardProblem& problem, const BackwardRoutines& routines);

/// As BackwardKernel::workspace_bound().
[[nodiscard]] size_t workspace_bound(const BackwardProblem& largest,
                                     const BackwardRoutines& routines);

}  // namespace foveal::cpu
