// From a problem to the tiled kernel that is compiled for it.
#pragma once

#include <optional>
#include <vector>

#include "core/device_info.hpp"
#include "cuda/device/prepare/params.hpp"
#include "cuda/device/tiled/config.hpp"
#include "cuda/runtime/program.hpp"
#include "foveal/attention.hpp"

namespace foveal::cuda {

/// For a problem that the kernels accept. The first has only its types, dims and features.
[[nodiscard]] ForwardConfig features_of(const AttentionProblem& problem);
[[nodiscard]] ForwardConfig config_of(Family family, Precision kernel,
                                      const AttentionProblem& problem, const DeviceInfo& device);
/// Nothing if the call quantises neither K nor V.
[[nodiscard]] std::optional<PrepareConfig> preparation_of(const ForwardConfig& config);

/// As an initialiser in kernel source.
[[nodiscard]] std::string spelling_of(const ForwardConfig& config);
[[nodiscard]] Program program_of(const ForwardConfig& config, int sm);

/// All that a call runs.
[[nodiscard]] std::vector<Program> programs_of(const ForwardConfig& config,
                                               const AttentionProblem& problem, int sm);

}  // namespace foveal::cuda
