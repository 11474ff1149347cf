#pragma once

#include <memory>

#include "core/kernel.hpp"
#include "cpu/routines.hpp"

namespace foveal::cpu {

/// Divides the problem among threads and lays out the workspace.
[[nodiscard]] std::unique_ptr<Launcher> make_launcher(const AttentionProblem& problem,
                                                      const Routines& routines);

/// As Kernel::workspace_bound().
[[nodiscard]] size_t workspace_bound(const AttentionProblem& largest, const Routines& routines);

}  // namespace foveal::cpu
